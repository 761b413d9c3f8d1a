// Copies that bypass the cache, for results that are too large to stay in it.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace mc2emu {

// A line that is written whole in this way is not read from memory first. All of it is loaded
// before any is stored: a load that comes between, at the same place in a page, would wait for the
// store.
inline void stream(uint8_t* to, const uint8_t* from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kLine = 64, kParts = kLine / sizeof(__m128i);
  const auto load = [&](size_t at) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
  };
  const auto store = [&](size_t at, __m128i part) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), part);
  };
  if (const auto address = reinterpret_cast<uintptr_t>(to); address % 16 == 0) {
    for (; (address + done) % kLine && done + 16 <= size; done += 16) store(done, load(done));
    for (; done + kLine <= size; done += kLine) {
      __m128i line[kParts];
      for (size_t i = 0; i < kParts; ++i) line[i] = load(done + 16 * i);
      for (size_t i = 0; i < kParts; ++i) store(done + 16 * i, line[i]);
    }
    for (; done + 16 <= size; done += 16) store(done, load(done));
  }
#endif
  if (done < size) std::memcpy(to + done, from + done, size - done);
}

// Other cores may see streamed bytes later than what is written after them, until this is called.
inline void finish_streams() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace mc2emu
