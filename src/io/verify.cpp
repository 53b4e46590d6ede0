#include "io/verify.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "io/layer_reader.h"
#include "io/survey.h"

namespace halfbyte::io {
namespace {

constexpr int64_t kChunkBytes = int64_t{16} << 20;
constexpr int64_t kPageBytes = 4096;
// Quantisers give all their blocks of zeros one scale. This many changes of scale in one run of them is no accident.
constexpr int64_t kMostScalesOverZeros = 32;

bool is_zero(const uint8_t* bytes, int64_t count) {
  static constexpr std::array<uint8_t, kPageBytes> kZeros{};
  return bytes[0] == 0 && std::memcmp(bytes, kZeros.data(), static_cast<size_t>(count)) == 0;
}

// The tensors that have one kind of anomaly: their number and the first one's name, for a single note.
struct Anomalies {
  int64_t count = 0;
  std::string first;

  void add(const std::string& name) {
    if (count++ == 0) first = name;
  }
};

class Verifier {
 public:
  Verifier(const Checkpoint& checkpoint, ThreadPool& threads, const Progress& progress)
      : checkpoint_(checkpoint), files_(checkpoint.files()), threads_(threads), progress_(progress) {}

  std::vector<std::string> run() {
    for (const std::string& name : files_.names()) total_ += files_.entry(name).bytes;
    std::set<std::string> scanned;
    for (const std::string& name : checkpoint_.layers()) {
      const StoredLayer& layer = checkpoint_.stored(name);
      if (layer.info.format == Format::dense) continue;
      for (int64_t expert = 0; expert < layer.matrices(); ++expert) check_matrix(layer, expert);
      for (const std::string& tensor : layer.tensors()) {
        const bool is_vector = tensor == layer.bias || tensor == layer.pre_quant_scale;
        scan(tensor, is_vector, tensor == layer.codes || tensor == layer.block_scales, padding_bytes(layer, tensor));
        scanned.insert(tensor);
      }
    }
    for (const std::string& name : files_.names()) {
      if (!scanned.contains(name)) scan(name, !is_calibration_record(name), files_.entry(name).shape.size() >= 2, 0);
    }
    files_.require_unchanged();
    return notes();
  }

 private:
  static int64_t padding_bytes(const StoredLayer& layer, const std::string& tensor) {
    return tensor == layer.codes ? (layer.padded_to - 1) * layer.row_bytes() : 0;
  }

  void report(int64_t bytes) {
    done_ += bytes;
    if (progress_) progress_(done_, total_);
  }

  void check_matrix(const StoredLayer& layer, int64_t expert) {
    const LayerReader reader(files_, layer, expert, threads_);
    reader.rotation();  // reading it checks it
    if (layer.info.has_input_scale && reader.input_scale() == 0) unset_.add(layer.input_scale);
    const int64_t band = ceil_div(kChunkBytes, layer.row_bytes());
    for (int64_t begin = 0; begin < layer.stored_rows; begin += band) {
      const QuantMatrix rows = reader.rows(begin, std::min(begin + band, layer.stored_rows));
      if (is_fp4(rows.format)) check_zeroed_codes(layer, rows.unpack(threads_), begin);
      report(0);
    }
  }

  void check_zeroed_codes(const StoredLayer& layer, const Fp4Rows& rows, int64_t first_row) const {
    const auto* scales = rows.block_scales.data<uint8_t>();
    const int64_t block_bytes = layer.block_cols / 2;
    int64_t changes = 0;
    for (int64_t block = 1; block < rows.block_scales.size(); ++block) {
      const bool zero = is_zero(rows.codes.data<uint8_t>() + block * block_bytes, block_bytes);
      changes = zero ? changes + (scales[block] != scales[block - 1] ? 1 : 0) : 0;
      if (changes < kMostScalesOverZeros) continue;
      files_.refuse(layer.codes, " is damaged: around row ", first_row + block / layer.blocks_per_row(),
                    " its codes are all zero bytes while their scales are not; download it again");
    }
  }

  void scan(const std::string& name, bool must_be_finite, bool is_matrix, int64_t padding) {
    const TensorEntry& entry = files_.entry(name);
    bool has_zero_page = false;
    for (int64_t begin = 0; begin < entry.bytes; begin += kChunkBytes) {
      const Tensor chunk = files_.bytes(name, begin, std::min(kChunkBytes, entry.bytes - begin));
      if (must_be_finite && entry.dtype) {
        const int64_t width = element_bytes(*entry.dtype);
        const int64_t bad = first_not_finite(chunk.data(), *entry.dtype, chunk.size() / width);
        if (bad >= 0) files_.refuse(name, " is NaN or infinite at element ", begin / width + bad);
      }
      // A failed download or disk leaves zeros in whole pages of the file.
      const int64_t end = is_matrix ? std::min(chunk.size(), entry.bytes - padding - begin) : 0;
      const int64_t first_page = round_up(entry.offset, kPageBytes) - entry.offset;
      for (int64_t page = first_page; page + kPageBytes <= end && !has_zero_page; page += kPageBytes) {
        has_zero_page = is_zero(chunk.data<uint8_t>() + page, kPageBytes);
      }
      report(chunk.size());
    }
    if (has_zero_page) zeroed_.add(name);
  }

  std::vector<std::string> notes() const {
    std::vector<std::string> found;
    if (zeroed_.count > 0) {
      found.push_back(cat(zeroed_.count, " matrix(es), such as ", zeroed_.first, ", hold ", kPageBytes,
                          " or more zero bytes in a row; unless the model has unused rows, the file is damaged, so "
                          "compare its checksum"));
    }
    if (unset_.count > 0) {
      found.push_back(cat(unset_.count, " activation scale(s), such as ", unset_.first,
                          ", were never calibrated; w4a4 takes those from each input"));
    }
    return found;
  }

  const Checkpoint& checkpoint_;
  const TensorFiles& files_;
  ThreadPool& threads_;
  const Progress& progress_;
  int64_t done_ = 0;
  int64_t total_ = 0;
  Anomalies zeroed_;
  Anomalies unset_;
};

}  // namespace

std::vector<std::string> verify(const Checkpoint& checkpoint, ThreadPool& threads, const Progress& progress) {
  return Verifier(checkpoint, threads, progress).run();
}

}  // namespace halfbyte::io
