#pragma once

// memcpy and memset are built in. nvcc offers device code no other function of this header.
