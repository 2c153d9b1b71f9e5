#pragma once

// malloc, free, abs, labs and llabs are built in. cuda.h includes this, so it claims no name that a source may have.
#ifndef EXIT_SUCCESS
#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
#endif
#ifndef RAND_MAX
#define RAND_MAX 2147483647
#endif
