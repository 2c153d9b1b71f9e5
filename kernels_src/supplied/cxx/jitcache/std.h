#pragma once

// The C++ headers here put libcu++'s names into jc_std, one by one: all of cuda::std would make sqrt ambiguous after
// `using namespace std`. std only looks there, so a name that NVRTC, CUTLASS or the source declares in std wins.
namespace jc_std {
namespace cs = ::cuda::std;
}

namespace std {
using namespace ::jc_std;
}
