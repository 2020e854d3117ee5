// Python bindings of the codec. It runs on the CPU, with a thread for each slice.
#include <nanobind/stl/vector.h>

#include <atomic>

#include "codec/syntax.h"
#include "core/bind.h"
#include "core/threads.h"

namespace rk::codec {
namespace {

using namespace nb::literals;

constexpr int kCodeWords = sizeof(Code) / sizeof(int), kGrain = 1024;
template <class T>
using CpuArray = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using CodeArray = nb::ndarray<int, nb::shape<-1, kCodeWords>, nb::c_contig, nb::device::cpu>;

std::span<Code> as_codes(const CodeArray& array) {
  return {reinterpret_cast<Code*>(array.data()), array.shape(0)};
}

void check_channels(size_t channels) {
  if (channels < 1 || channels > kMaxChannels) throw std::invalid_argument("expected 1 to 4 channels");
}

void quantize(const Device& device, const Quantizer& quantizer, CpuArray<const float> gaussians,
              CodeArray out) {
  const std::span<Code> codes = as_codes(out);
  if (gaussians.ndim() != 2 || gaussians.shape(0) != codes.size())
    throw std::invalid_argument("gaussians: expected a row for each code");
  const size_t columns = gaussians.shape(1);
  check_channels(columns - gaussians2d::kColor);
  parallel_ranges(device.threads, int(codes.size()), kGrain, [&](int begin, int end) {
    for (int i = begin; i < end; ++i) {
      const float* row = gaussians.data() + i * columns;
      float error = 0.f;
      codes[i] = with_constant<1, kMaxChannels>(int(columns) - gaussians2d::kColor, [&](auto channels) {
        return quantizer.quantize<channels.value>({row[0], row[1], row[2], row[3], row[4]},
                                                  row + gaussians2d::kColor, error);
      });
    }
  });
}

void dequantize(const Device& device, const Quantizer& quantizer, CodeArray in, CpuArray<float> means,
                CpuArray<float> scales, CpuArray<float> angles, CpuArray<float> colors) {
  const std::span<Code> codes = as_codes(in);
  const size_t count = codes.size();
  float *mean = checked_data(means, 2 * count, device, "means"),
        *scale = checked_data(scales, 2 * count, device, "scales");
  float *angle = checked_data(angles, count, device, "angles"),
        *color = checked_data(colors, kMaxChannels * count, device, "colors");
  parallel_ranges(device.threads, int(count), kGrain, [&](int begin, int end) {
    for (int64_t i = begin; i < end; ++i) {
      const Quantizer::Values values = quantizer.dequantize(codes[i]);
      mean[2 * i] = values.x + 0.5f, mean[2 * i + 1] = values.y + 0.5f;
      scale[2 * i] = values.axes.major, scale[2 * i + 1] = values.axes.minor;
      angle[i] = values.axes.angle * (180 / kPi);
      for (int k = 0; k < kMaxChannels; ++k)
        color[kMaxChannels * i + k] = float(codes[i].amplitude[k]) * values.gain;
    }
  });
}

// Calls body(slice, its codes, first row, end row) for each slice, in parallel.
template <class Body>
void for_each_slice(const Device& device, const Quantizer& quantizer, const CodeArray& array, int slice_rows,
                    const std::vector<int>& counts, const Body& body) {
  if (slice_rows < 1 || counts.size() != size_t(ceil_div(quantizer.rows(), slice_rows)))
    throw std::invalid_argument("counts: expected one for each slice");
  std::vector<size_t> starts = {0};
  for (const int count : counts) starts.push_back(starts.back() + unsigned(count));
  if (starts.back() != array.shape(0)) throw std::invalid_argument("counts: must add up to the codes");
  parallel_for(device.threads, int(counts.size()), [&](int slice) {
    body(slice, as_codes(array).subspan(starts[slice], counts[slice]), slice * slice_rows,
         vmin((slice + 1) * slice_rows, quantizer.rows()));
  });
}

std::vector<nb::bytes> encode(const Device& device, const Quantizer& quantizer, int channels, CodeArray codes,
                              int slice_rows, const std::vector<int>& counts) {
  check_channels(channels);
  std::vector<std::vector<uint8_t>> streams(counts.size());
  std::atomic<bool> ordered = true;
  {
    const nb::gil_scoped_release unlocked;
    for_each_slice(device, quantizer, codes, slice_rows, counts,
                   [&](int slice, std::span<Code> own, int first, int end) {
                     RangeEncoder encoder;
                     if (!SliceCoder(encoder, quantizer, channels).code(own, first, end)) ordered = false;
                     streams[slice] = encoder.finish();
                   });
  }
  if (!ordered) throw std::invalid_argument("codes: must be in raster order of their cells");
  std::vector<nb::bytes> slices;
  for (const auto& stream : streams) slices.emplace_back(stream.data(), stream.size());
  return slices;
}

bool decode(const Device& device, const Quantizer& quantizer, int channels, CodeArray codes, int slice_rows,
            const std::vector<int>& counts, const std::vector<nb::bytes>& slices) {
  check_channels(channels);
  if (slices.size() != counts.size()) throw std::invalid_argument("slices: expected one for each count");
  std::vector<std::span<const uint8_t>> streams;
  for (const nb::bytes& slice : slices)
    streams.emplace_back(static_cast<const uint8_t*>(slice.data()), slice.size());
  std::atomic<bool> valid = true;
  const nb::gil_scoped_release unlocked;
  for_each_slice(device, quantizer, codes, slice_rows, counts,
                 [&](int slice, std::span<Code> own, int first, int end) {
                   if (!valid) return;
                   RangeDecoder decoder(streams[slice]);
                   if (!SliceCoder(decoder, quantizer, channels).code(own, first, end) ||
                       decoder.consumed() != streams[slice].size())
                     valid = false;
                 });
  return valid;
}

}  // namespace

void bind(nb::module_ module) {
  module.attr("code_words") = kCodeWords;
  module.attr("min_sigma") = std::exp2(double(kLogMinSigma) / kOne);
  nb::class_<Quantizer>(module, "Quantizer", "The lattice of a .g2d file.")
      .def(
          "__init__",
          [](Quantizer* self, int width, int height, int cell, float step) {
            if (vmin(width, height) < 1 || vmax(width, height) > 65535 || cell < 1 || cell > kMaxCell ||
                !(step > 0.f))
              throw std::invalid_argument("Quantizer: a size, the cell or the step is out of range");
            new (self) Quantizer{width, height, cell, step};
          },
          "width"_a, "height"_a, "cell"_a, "step"_a,
          "`cell` is in pixels, and `step` is that of the amplitudes.");
  module.def(
      "quantize", &quantize, "device"_a, "quantizer"_a, "gaussians"_a, "codes"_a, ReleaseGil(),
      "Writes the nearest `codes` (count, code_words) to a fit's packed `gaussians`. A code is four "
      "amplitudes, the minor size, the ratio, the angle, the cell's column and row, and x and y within it.");
  module.def("dequantize", &dequantize, "device"_a, "quantizer"_a, "codes"_a, "means"_a, "scales"_a,
             "angles"_a, "colors"_a, ReleaseGil(),
             "Writes a model's arrays for the codes. `colors` is (count, 4), in the file's basis.");
  module.def("encode", &encode, "device"_a, "quantizer"_a, "channels"_a, "codes"_a, "slice_rows"_a,
             "counts"_a,
             "Returns the bytes of each slice of `slice_rows` rows of cells, which holds its `counts` of the "
             "codes. Those must come from `quantize`, in raster order of their cells.");
  module.def("decode", &decode, "device"_a, "quantizer"_a, "channels"_a, "codes"_a, "slice_rows"_a,
             "counts"_a, "slices"_a,
             "Writes the `codes`, which start as zeros, and returns whether each slice held its count in "
             "exactly its bytes.");
}

}  // namespace rk::codec
