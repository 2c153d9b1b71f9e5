#pragma once

// assert is built in.
