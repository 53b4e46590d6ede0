#include "jobs/h3/video/fingerprint.h"

#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <filesystem>

#include "core/error.h"
#include "io/mapped_file.h"
#include "io/staging.h"
#include "io/tensor_files.h"
#include "models/qwen_vl/config.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kChunkBytes = int64_t{16} << 20;
/// File times are coarse, so a file this young could change again and keep them.
constexpr std::chrono::seconds kSettled{2};

std::string hash_of(std::string_view bytes) {
  uint64_t hash = std::hash<std::string_view>{}(bytes);
  std::string digits;
  for (; digits.size() < 16; hash >>= 4) digits += std::string_view("0123456789abcdef")[hash % 16];
  return digits;
}

std::string hash_contents(const std::string& path) {
  const auto file = std::make_shared<io::MappedFile>(path);
  std::vector<std::string> hashes(static_cast<size_t>((file->size() + kChunkBytes - 1) / kChunkBytes));
  ThreadPool(hashes.size() > 1 ? 0 : 1).run(std::ssize(hashes), [&](int64_t index, int /*worker*/) {
    const Tensor chunk = file->view(index * kChunkBytes, std::min(kChunkBytes, file->size() - index * kChunkBytes));
    io::prefetch(chunk);
    hashes[index] = hash_of({chunk.data<char>(), static_cast<size_t>(chunk.bytes())});
  });
  file->require_unchanged();
  std::string joined;
  for (const std::string& hash : hashes) joined += hash;
  return hash_of(joined);
}

/// What any write to the file changes: programs can set its mtime, but not its ctime. Empty if not worth remembering.
std::string stamp_of(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || status.st_size <= kChunkBytes) return "";
  if (std::chrono::system_clock::from_time_t(status.st_ctime) + kSettled > std::chrono::system_clock::now()) return "";
  return cat(status.st_dev, "-", status.st_ino, "-", status.st_size, "-", status.st_mtime, "-", status.st_ctime);
}

std::string config_at(const fs::path& path) { return io::path_exists(path) ? Json::read_file(path).dump() : "null"; }

std::string configs_of(Part part, const io::Checkpoint& checkpoint, bool with_pictures) {
  const fs::path folder = fs::absolute(checkpoint.folder() + "/").lexically_normal().parent_path();
  std::string configs = checkpoint.config().dump() + config_at(folder / "hf_quant_config.json");
  if (part == Part::text_encoder && with_pictures) configs += models::qwen_vl::read_preprocessor(checkpoint).dump();
  if (part == Part::video_vae && folder.filename() == "source") configs += config_at(folder / "../config.json");
  if (part == Part::audio_vae) configs += config_at(folder / "metadata.json");
  return configs;
}

}  // namespace

std::string fingerprint_file(const std::string& path, const std::string& cache) {
  const std::string stamp = cache.empty() ? "" : stamp_of(path);
  if (stamp.empty()) return hash_contents(path);
  const std::string memo = cat(cache, "/fingerprints/", stamp);
  std::string hash;
  try {
    if (io::path_exists(memo)) return Json::read_file(memo).string();
    hash = hash_contents(path);
    if (stamp_of(path) == stamp) io::write_text_file(memo, Json(hash).dump());
  } catch (const Error&) {
    if (hash.empty()) hash = hash_contents(path);  // a memo that cannot be read or written costs only time
  }
  return hash;
}

std::string fingerprint(Part part, const io::Checkpoint& checkpoint, const std::string& cache, bool with_pictures) {
  const auto is_read = [&](const io::TensorEntry& entry) {
    return part != Part::text_encoder || models::qwen_vl::reads_tensor(entry.name, with_pictures);
  };
  std::vector<std::string> hashes;
  for (const io::SafetensorsFile& shard : checkpoint.files().shards()) {
    if (std::ranges::any_of(shard.entries(), is_read)) hashes.push_back(fingerprint_file(shard.path(), cache));
  }
  std::ranges::sort(hashes);
  std::string whole = configs_of(part, checkpoint, with_pictures);
  for (const std::string& hash : hashes) whole += hash;
  return hash_of(whole);
}

std::string fingerprint(Part part, const std::string& path, const std::string& cache, bool with_pictures,
                        const LoadOptions& asked) {
  if (part != Part::tokenizer) return fingerprint(part, open_part(part, path, asked), cache, with_pictures);
  const fs::path whole = fs::is_directory(path) ? fs::path(path) / "tokenizer.json" : fs::path(path);
  if (io::path_exists(whole) && whole.filename() != "vocab.json") return fingerprint_file(whole, cache);
  return hash_of(fingerprint_file(whole.parent_path() / "vocab.json", cache) +
                 fingerprint_file(whole.parent_path() / "merges.txt", cache));
}

}  // namespace halfbyte::jobs
