constexpr int kFactor = 2;
