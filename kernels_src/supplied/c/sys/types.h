#pragma once

// uint, ushort, ulong and ssize_t are declared where a source uses them without declaring them.
#include <stdint.h>
