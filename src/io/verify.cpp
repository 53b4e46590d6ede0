#include "io/verify.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <set>
#include <utility>

#include "io/layer_reader.h"
#include "io/survey.h"

namespace halfbyte::io {
namespace {

constexpr int64_t kChunkBytes = int64_t{16} << 20;
/// Of codes, so that their copies stay in a core's cache.
constexpr int64_t kBandBytes = int64_t{1} << 19;
constexpr int64_t kTasksForEachThread = 64;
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
  std::string last;

  void add(const std::string& name) {
    if (std::exchange(last, name) != name && count++ == 0) first = name;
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
    finish_tasks();
    files_.require_unchanged();
    return notes();
  }

 private:
  /// A part of the work for one thread. If it returns true, `tensor` has the anomaly.
  struct Task {
    std::function<bool()> look;
    Anomalies* anomalies;
    std::string tensor;
  };

  static int64_t padding_bytes(const StoredLayer& layer, const std::string& tensor) {
    return tensor == layer.codes ? (layer.padded_to - 1) * layer.row_bytes() : 0;
  }

  void add(Task task) {
    tasks_.push_back(std::move(task));
    if (std::ssize(tasks_) >= kTasksForEachThread * threads_.size()) finish_tasks();
  }

  void finish_tasks() {
    std::vector<uint8_t> found(tasks_.size());
    threads_.run(std::ssize(tasks_),
                 [&](int64_t index, int /*worker*/) { found[index] = tasks_[index].look() ? 1 : 0; });
    for (size_t index = 0; index < tasks_.size(); ++index) {
      if (found[index] != 0) tasks_[index].anomalies->add(tasks_[index].tensor);
    }
    tasks_.clear();
    if (progress_) progress_(done_, total_);
  }

  void check_matrix(const StoredLayer& layer, int64_t expert) {
    const int64_t band = ceil_div(kBandBytes, layer.row_bytes());
    for (int64_t begin = 0; begin < layer.stored_rows; begin += band) {
      const auto look = [this, &layer, expert, begin, band] {
        const LayerReader reader(files_, layer, expert, calling_thread_);
        if (begin == 0) reader.rotation();  // reading it checks it
        // Bands overlap, so that none cuts a short run of zeros in two.
        const int64_t end = begin + band + ceil_div(kPageBytes, layer.row_bytes());
        const QuantMatrix rows = reader.rows(begin, std::min(end, layer.stored_rows));
        if (is_fp4(rows.format)) check_zeroed_codes(layer, rows.unpack(calling_thread_), begin);
        return begin == 0 && layer.info.has_input_scale && reader.input_scale() == 0;
      };
      add({look, &unset_, layer.input_scale});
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
    for (int64_t begin = 0; begin < entry.bytes && (must_be_finite || is_matrix); begin += kChunkBytes) {
      const auto has_zero_page = [=, this, &entry] {
        const Tensor chunk = files_.bytes(entry.name, begin, std::min(kChunkBytes, entry.bytes - begin));
        if (must_be_finite && entry.dtype) {
          const int64_t width = element_bytes(*entry.dtype);
          const int64_t bad = first_not_finite(chunk.data(), *entry.dtype, chunk.size() / width);
          if (bad >= 0) files_.refuse(entry.name, " is NaN or infinite at element ", begin / width + bad);
        }
        // A failed download or disk leaves zeros in whole pages of the file.
        const int64_t end = is_matrix ? std::min(chunk.size(), entry.bytes - padding - begin) : 0;
        const int64_t first_page = round_up(entry.offset, kPageBytes) - entry.offset;
        for (int64_t page = first_page; page + kPageBytes <= end; page += kPageBytes) {
          if (is_zero(chunk.data<uint8_t>() + page, kPageBytes)) return true;
        }
        return false;
      };
      add({has_zero_page, &zeroed_, name});
    }
    done_ += entry.bytes;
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
  ThreadPool calling_thread_{1};
  const Progress& progress_;
  std::vector<Task> tasks_;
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
