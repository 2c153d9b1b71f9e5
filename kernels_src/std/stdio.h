#pragma once

// printf is built in.
