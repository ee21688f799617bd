// A model of CUDA's caching allocator. It only keeps the books: the bytes themselves come from the host.
// Its constants are torch's, divided by 64, so that small tests meet the fragmentation of large models.
#include <cstdint>
#include <mutex>
#include <set>
#include <tuple>

class Cache {
 public:
  // A part of a segment that was taken from the driver. A segment goes back only when it is one free span.
  struct Span {
    int64_t size, address;
    bool is_small, is_used;
    Span *before, *after;
  };

  int64_t reserved = 0, flushes = 0;

  // Null if it doesn't fit under `cap`, even after the cache has been emptied.
  Span* take(int64_t size, int64_t cap) {
    std::lock_guard lock(mutex);
    bool is_small = size <= MB;
    auto& spans = free_spans[is_small];
    Span wanted{size, -1}, *span;
    if (auto best = spans.lower_bound(&wanted); best != spans.end()) {
      span = *best;
      spans.erase(best);
    } else {
      int64_t segment = is_small ? 2 * MB : size < 10 * MB ? 20 * MB : (size + 2 * MB - 1) / (2 * MB) * 2 * MB;
      if (reserved + segment > cap) flushes++, empty();
      if (reserved + segment > cap) return nullptr;
      reserved += segment;
      span = new Span{segment, top += 2 * segment, is_small};
    }
    if (int64_t rest = span->size - size; is_small ? rest >= 8 : rest > MB) {
      auto* tail = new Span{rest, span->address + size, is_small, false, span, span->after};
      if (tail->after) tail->after->before = tail;
      span->after = tail, span->size = size;
      spans.insert(tail);
    }
    span->is_used = true;
    return span;
  }

  void give_back(Span* span) {
    std::lock_guard lock(mutex);
    auto& spans = free_spans[span->is_small];
    span->is_used = false;
    if (span->before && !span->before->is_used) spans.erase(span = span->before), absorb_next(span);
    if (span->after && !span->after->is_used) spans.erase(span->after), absorb_next(span);
    spans.insert(span);
  }

  void empty() {
    std::lock_guard lock(mutex);
    for (auto& spans : free_spans)
      std::erase_if(spans, [&](Span* span) {
        if (span->before || span->after) return false;
        reserved -= span->size;
        delete span;
        return true;
      });
  }

 private:
  static constexpr int64_t MB = (1 << 20) / 64;

  struct BySize {
    bool operator()(Span* a, Span* b) const { return std::tie(a->size, a->address) < std::tie(b->size, b->address); }
  };

  static void absorb_next(Span* span) {
    Span* next = span->after;
    span->size += next->size;
    if ((span->after = next->after)) span->after->before = span;
    delete next;
  }

  std::set<Span*, BySize> free_spans[2];
  std::recursive_mutex mutex;
  int64_t top = 0;
};
