#pragma once

// All of the runtime's header that device code can use is built in.
