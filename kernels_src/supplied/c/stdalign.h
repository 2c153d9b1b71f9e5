#pragma once

// alignas and alignof are keywords.
