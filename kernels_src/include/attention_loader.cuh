// Load keys and values, packed or paged, a whole tile at a time.
//
// Each thread takes a run of neighbouring keys, which lies in one page. So a tile costs it one page-table entry,
// which it reads a tile ahead, and no division.
#pragma once

#include "async_copy.cuh"
#include "attention_scheduler.cuh"
#include "attention_tiles.cuh"

namespace jitcache {

// Where a run of keys starts: in its sequence, and in the cache.
struct KvSlot {
  int key;
  u32 page, offset;
};

// The slots of the keys `first`, `first + step`, and so on.
class PageIterator {
 public:
  template <typename T>
  __device__ PageIterator(const AttentionParams<T>& params, const WorkTile& work, int first, int step)
      : table_(params.block_table ? params.block_table + work.sequence * params.layout.table_stride : nullptr),
        end_(params.block_table ? work.end : 0),
        page_size_(params.layout.page_size),
        step_(step),
        step_pages_(step / page_size_),
        step_offset_(step % page_size_),
        index_(first / page_size_),
        ahead_{first, 0, work.key_origin + first % page_size_} {
    look_up();
  }

  __device__ KvSlot next() {
    const KvSlot slot = ahead_;
    ahead_.key += step_, index_ += step_pages_, ahead_.offset += step_offset_;
    if (ahead_.offset >= page_size_) ahead_.offset -= page_size_, ++index_;
    look_up();
    return slot;
  }

 private:
  __device__ void look_up() { ahead_.page = ahead_.key < end_ ? table_[index_] : 0; }

  const int* table_;
  int end_;
  u32 page_size_, step_, step_pages_, step_offset_, index_;
  KvSlot ahead_;
};

// The keys or the values of a block's KV head. Only the last of a row's spans may reach past the head's end.
template <typename T, int Spans, int Run, bool Vectorized, int Lanes = kSpanLanes>
class KvSource {
 public:
  __device__ KvSource(const T* cache, const AttentionLayout::Strides& strides, const WorkTile& work)
      : head_(opaque(__cvta_generic_to_global(cache + work.kv_head * strides.head + work.first_column +
                                              chunk_column<Lanes>(0)))),
        strides_(strides),
        begin_(work.begin),
        keys_(max(work.end - work.begin, 0)),
        last_span_keys_(opaque(chunk_column<Lanes>(Spans - 1) < work.columns ? keys_ : 0)) {}

  // Calls copy(row, span, from, wanted) for this lane's chunks of a run. Those outside the work or the head are not
  // wanted, and must be zeroed: an unused slot may hold NaN, and 0 * NaN is not 0.
  template <typename Copy>
  __device__ void for_each_chunk(const KvSlot& slot, Copy copy) const {
    size_t address = opaque(head_ + (slot.page * strides_.page + slot.offset * strides_.token) * sizeof(T));
#pragma unroll
    for (int row = 0; row < Run; ++row, address = opaque(address + strides_.token * sizeof(T))) {
      const T* from = static_cast<const T*>(__cvta_global_to_generic(address));
      const u32 key = slot.key + row - begin_;
#pragma unroll
      for (int span = 0; span < Spans; ++span) {
        copy(row, span, from + span * Lanes * kChunk, key < (span < Spans - 1 ? keys_ : last_span_keys_));
      }
    }
  }

  __device__ void load(RegisterTile<T, Run, Spans>& tile, const KvSlot& slot) const {
    for_each_chunk(slot, [&](int row, int span, const T* from, bool wanted) {
      tile.at[row][span] = wanted ? load_pack<kChunk, Vectorized>(from) : Pack<T, kChunk>{};
    });
  }

  // As `load`, but a chunk that is not wanted keeps what it held: zeros, or an earlier key's, which a weight of 0 hides.
  __device__ void reload(RegisterTile<T, Run, Spans>& tile, const KvSlot& slot) const {
    for_each_chunk(slot, [&](int row, int span, const T* from, bool wanted) {
      if (wanted) tile.at[row][span] = load_pack<kChunk, Vectorized>(from);
    });
  }

 private:
  static_assert(kPageUnit % Run == 0);

  size_t head_;  // the global address of this lane's first chunk of key 0
  const AttentionLayout::Strides& strides_;
  int begin_;
  u32 keys_, last_span_keys_;  // the second is 0 if the head ends before this lane's last chunk
};

// Fills a tile in shared memory while the block computes: by cp.async where it can, and else through registers.
template <typename T, int D, int Run, bool Vectorized, typename Tile>
class TileLoader {
 public:
  __device__ TileLoader(Tile& tile, const KvSource<T, D / kSpan, Run, Vectorized>& source)
      : tile_(tile), source_(source) {}

  // The first of this thread's rows of a tile.
  __device__ static int first_row() { return threadIdx.x / kSpanLanes * Run; }

  __device__ void start(const KvSlot& slot) {
    if constexpr (kAsync) {
      T* const to = &tile_.at[first_row()][chunk_column(0)];
      source_.for_each_chunk(slot, [&](int row, int span, const T* from, bool wanted) {
        cp_async_zfill<true>(to + row * Tile::kPitch + span * kSpan, from, wanted * kChunk);
      });
    } else {
      source_.load(staged_, slot);
    }
  }

  // A barrier, after which the whole tile can be read.
  __device__ void finish() {
    if constexpr (kAsync) {
      cp_async_wait_all();
    } else {
#pragma unroll
      for (int row = 0; row < Run; ++row) {
#pragma unroll
        for (int span = 0; span < D / kSpan; ++span) {
          tile_.store(first_row() + row, span, staged_.template load<typename Tile::Widened>(row, span));
        }
      }
      __syncthreads();
    }
  }

 private:
  static constexpr bool kAsync = __CUDA_ARCH__ >= 800 && Vectorized && !Tile::kConverts && !kSame<T, e4m3>;

  Tile& tile_;
  KvSource<T, D / kSpan, Run, Vectorized> source_;
  RegisterTile<T, Run, D / kSpan> staged_;
};

}  // namespace jitcache
