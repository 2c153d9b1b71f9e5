#pragma once

// va_list and its macros are built in.
