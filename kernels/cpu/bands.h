// Most convolutions work through their input a cache-sized band at a time: some rows of one image,
// or a few whole images. A band holds its padding as real zeros, so inner loops have no edge cases.
#pragma once

#include "factors.h"
#include "lookahead.h"

#include "../common/window.h"

namespace VARIANT {

// NHWC images. With a mask, `data` is the gradient of a 2x2 stride-2 max pool, and stands for the
// full size images that hold each value at its argmax and zero elsewhere.
struct Images {
  const Stored* data;
  const uint8_t* mask;
  Index count, height, width, channels;

  // Writes pixels `begin` to `end` of one row, `pixel_stride` apart.
  void copy_row(Index image, Index row, Index begin, Index end, Stored* to,
                Index pixel_stride) const;
};

// How a launch is cut up: into bands of output rows, and its filters into `filter_splits`.
// A band has several images only if it has all of their rows.
struct Division {
  Index images, rows, filter_splits;
};

// The output rows that one band serves.
struct Band {
  Index first_image, images, first_row, rows;
};

// Some of a window's taps along one axis: first, first + step, ...
struct Taps {
  Index count, first = 0, step = 1;

  Index operator[](Index n) const { return first + n * step; }
};

// A convolution with some of the window's taps, whose height x width outputs start at element
// `origin` of y. The forward pass is one phase; a strided input gradient interleaves several.
template <class Weight>
struct PackedPhase {
  const Weight* weights;
  Taps rows, cols;
  Index height, width, origin;
};

// How a kernel reads a band: a lane's factors at a time; in vectors that may run past the end of a
// row; or in vectors of channels, so that pixels are best padded to whole vectors.
enum class Access { elements, row_vectors, channel_vectors };

class Bands {
 public:
  // A kernel's vectors start at multiples of `run`, within a pixel or a window. A sum over
  // pixels takes a `depth` of kDepth: that many images share each lane, and count as one. It also
  // steps from pixel to pixel; with `spread`, those never all fall into a few sets of the cache.
  Bands(Scratch& scratch, const Images& source, const Window& window, const Division& division,
        Access access = Access::elements, Index run = 0, Index depth = 1, bool spread = false);

  // Makes data() hold that band.
  void load(const Band& band);
  const Stored* data() const { return data_; }

  // Asks for what loading that band will read.
  void request(Lookahead& ahead, Lookahead::Kind kind, const Band& band) const;

  // Loads each of this thread's bands in turn, and calls visit(band, next band). The last band is
  // followed by one of no images.
  template <class Visit>
  void for_each(Share share, Visit visit) {
    const Index units = ceil_div(source_.count, depth_) * bands_per_image_, end = share.end(units);
    const auto band_at = [&](Index unit) {
      const Index first_row = unit % bands_per_image_ * division_.rows;
      return Band{unit / bands_per_image_, std::clamp<Index>(end - unit, 0, division_.images),
                  first_row, std::min(division_.rows, window_.rows.out - first_row)};
    };
    for (Index unit = share.begin(units); unit < end; unit += division_.images) {
      load(band_at(unit));
      visit(band_at(unit), band_at(unit + division_.images));
    }
  }

  // Where the window of an output starts; the image and row count from the band's first.
  Index corner(Index image, Index row, Index column) const {
    return image * image_stride_ + row * window_.rows.stride * row_stride_ +
           column * window_.cols.stride * pixel_stride_;
  }

  // Where a tap lies from its window's corner.
  Index tap(Index r, Index s) const {
    return r * window_.rows.dilation * row_stride_ + s * window_.cols.dilation * pixel_stride_;
  }

  // The corner of every output of a full band, row by row. A shorter band uses the first few.
  const Index* corners(Scratch& scratch) const;

  // Where `count` factors of each of those taps lie from their window's corner, a lane at a time.
  // With `overlaps`, a last lane that would reach past them starts earlier.
  const Index* window_elements(Scratch& scratch, const Taps& rows, const Taps& cols, Index count,
                               bool overlaps = false) const;

  Index outputs(const Band& band) const { return band.images * band.rows * window_.cols.out; }

  // The most that a band spans.
  Index pixels() const { return division_.images * image_stride_ / pixel_stride_; }

 private:
  void interleave_row(Index first_image, Index row, Index begin, Index end, Stored* to) const;

  Images source_;
  Window window_;
  Division division_;
  Index depth_, bands_per_image_, pixel_stride_, row_stride_, image_stride_;
  Stored* copy_ = nullptr;      // null if the source can be read where it lies
  Stored* unpooled_ = nullptr;  // a row of each image that is to be interleaved
  const Stored* data_ = nullptr;
};

// The window that takes each pixel of an image once, with zeros beyond it up to rows x columns.
inline Window tiling(const Images& images, int rows, int columns, int side) {
  return {{int(images.height), rows, side, side, 0, 1},
          {int(images.width), columns, side, side, 0, 1}};
}

}  // namespace VARIANT
