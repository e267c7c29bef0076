#include "bands.h"

#include "../common/pooling.h"

namespace VARIANT {
namespace {

// The inputs that `outputs` adjacent outputs span.
Index extent(const Axis& axis, Index outputs) { return (outputs - 1) * axis.stride + axis.span(); }

bool needs_padding(const Axis& axis) {
  return axis.pad > 0 || extent(axis, axis.out) - axis.pad > axis.size;
}

}  // namespace

PYCNN_FLATTEN void Images::copy_row(Index image, Index row, Index begin, Index end, Stored* to,
                                    Index pixel_stride) const {
  const Index c = channels;
  if (!mask) {
    const Stored* from = data + ((image * height + row) * width + begin) * c;
    if (pixel_stride == c) {
      std::copy_n(from, (end - begin) * c, to);
      return;
    }
    for (Index w = begin; w < end; ++w, from += c, to += pixel_stride) copy_factors(from, c, to);
    return;
  }
  const Index pooled_end = row / 2 < height / 2 ? std::clamp(width / 2 * 2, begin, end) : begin;
  const Index first = (image * (height / 2) + row / 2) * (width / 2) * c;
  const Stored* const values = data + first;
  const uint8_t* const taps = mask + first;
  const int left_tap = row % 2 * 2;
  for (Index w = begin / 2 * 2; std::max(w, begin) < pooled_end; w += 2) {
    for_lanes(c, [&](Lanes lanes, Index j) {
      const Index at = (w >> 1) * c + j;
      const Vec value = lanes.load(values + at), tap = lanes.load(taps + at);
      prefetch(values + at + kLookahead);
      Stored* const left = to + (w - begin) * pixel_stride + j;
      if (w >= begin) lanes.store(left, routed(value, tap, left_tap));
      if (w + 1 < pooled_end) lanes.store(left + pixel_stride, routed(value, tap, left_tap + 1));
    });
  }
  std::fill(to + (pooled_end - begin) * pixel_stride, to + (end - begin) * pixel_stride, Stored{});
}

Bands::Bands(Scratch& scratch, const Images& source, const Window& window, const Division& division,
             Access access, Index run, Index depth, bool spread)
    : source_(source),
      window_(window),
      division_(division),
      depth_(depth),
      bands_per_image_(ceil_div(window.rows.out, division.rows)) {
  const Index multiple = access == Access::channel_vectors ? kLanes
                         : access == Access::elements      ? kDepth
                                                           : 1;
  const bool overread = access == Access::elements ? source.channels % multiple : run % kLanes;
  const Index padded = depth * round_up(source.channels, multiple);
  const Index gap = spread && padded % (8 * kLineElements) == 0 ? kLineElements : 0;
  const bool copied = overread || gap || depth > 1 || source.mask || needs_padding(window.rows) ||
                      needs_padding(window.cols);
  pixel_stride_ = copied ? padded + gap : source.channels;
  row_stride_ = (copied ? extent(window.cols, window.cols.out) : source.width) * pixel_stride_;
  image_stride_ = (copied ? extent(window.rows, division.rows) : source.height) * row_stride_;
  if (!copied) return;
  const Index size = division.images * image_stride_ + kDepth * kLanes;
  data_ = copy_ = scratch.take<Stored>(size);
  std::fill_n(copy_, size, Stored{});  // loading never overwrites the padding at the sides
  if (depth > 1 && source.mask)
    unpooled_ = scratch.take<Stored>(depth * source.width * source.channels);
}

PYCNN_FLATTEN void Bands::interleave_row(Index first_image, Index row, Index begin, Index end,
                                         Stored* to) const {
  const Index c = source_.channels;
  const Stored* from[2] = {};
  for (Index n = 0; n < depth_ && first_image + n < source_.count; ++n) {
    Stored* const unpooled = unpooled_ ? unpooled_ + n * source_.width * c : nullptr;
    if (unpooled) source_.copy_row(first_image + n, row, begin, end, unpooled, c);
    from[n] = unpooled
                  ? unpooled
                  : source_.data +
                        (((first_image + n) * source_.height + row) * source_.width + begin) * c;
  }
  // What the last vector writes past the end is zeros, on padding or on pixels that are yet to
  // come.
  const Index length = pixel_stride_ == depth_ * c ? (end - begin) * c : c;
  for (Index at = 0; at < (end - begin) * c; at += length, to += pixel_stride_)
    interleave(from[0] + at, from[1] ? from[1] + at : nullptr, length, to);
}

void Bands::load(const Band& band) {
  const Axis &rows = window_.rows, &cols = window_.cols;
  const Index top = rows.start(band.first_row), left = cols.start(0);
  if (!copy_) {
    data_ = source_.data + band.first_image * image_stride_ + top * row_stride_ +
            left * source_.channels;
    return;
  }
  const Index begin = std::max<Index>(left, 0),
              end = std::min(left + extent(cols, cols.out), source_.width);
  for (Index image = 0; image < band.images && begin < end; ++image) {
    for (Index row = 0; row < extent(rows, band.rows); ++row) {
      Stored* const to = copy_ + image * image_stride_ + row * row_stride_;
      if (kNarrow && depth_ > 1 && rows.inside(top + row)) {
        interleave_row((band.first_image + image) * depth_, top + row, begin, end,
                       to + (begin - left) * pixel_stride_);
      } else if (rows.inside(top + row)) {
        source_.copy_row(band.first_image + image, top + row, begin, end,
                         to + (begin - left) * pixel_stride_, pixel_stride_);
      } else if (bands_per_image_ > 1) {
        std::fill_n(to, row_stride_, Stored{});
      }
    }
  }
}

void Bands::request(Lookahead& ahead, Lookahead::Kind kind, const Band& band) const {
  const Index shrink = source_.mask ? 2 : 1, height = source_.height / shrink;
  const Index line = source_.width / shrink * source_.channels,
              start = window_.rows.start(band.first_row);
  const Index top = std::max<Index>(start, 0) / shrink;
  const Index bottom = std::min(height, ceil_div(start + extent(window_.rows, band.rows), shrink));
  ahead.request(kind, source_.data + (band.first_image * depth_ * height + top) * line,
                (bottom - top) * line, band.images * depth_, height * line);
}

const Index* Bands::corners(Scratch& scratch) const {
  Index* const table = scratch.take<Index>(division_.images * division_.rows * window_.cols.out);
  Index* next = table;
  for (Index image = 0; image < division_.images; ++image) {
    for (Index row = 0; row < division_.rows; ++row) {
      for (Index column = 0; column < window_.cols.out; ++column)
        *next++ = corner(image, row, column);
    }
  }
  return table;
}

const Index* Bands::window_elements(Scratch& scratch, const Taps& rows, const Taps& cols,
                                    Index count, bool overlaps) const {
  Index* const table = scratch.take<Index>(rows.count * cols.count * ceil_div(count, kDepth));
  Index* next = table;
  for (Index r = 0; r < rows.count; ++r) {
    for (Index s = 0; s < cols.count; ++s) {
      const Index first = tap(rows[r], cols[s]);
      for (Index c = 0; c < count; c += kDepth)
        *next++ = first + (overlaps ? std::min(c, count - kDepth) : c);
    }
  }
  return table;
}

}  // namespace VARIANT
