#include "jobs/inspect.h"

#include <map>

#include "io/verify.h"
#include "models/family.h"

namespace halfbyte::jobs {
namespace {

struct Totals {
  int64_t layers = 0;
  int64_t weights = 0;
  int64_t bytes = 0;
};

Json describe_layer(const io::StoredLayer& layer) {
  const io::LayerInfo& info = layer.info;
  Json report = Json::Object{
      {"name", layer.name}, {"format", layer.format_name()}, {"dialect", name_of(info.dialect)}, {"rows", info.rows},
      {"cols", info.cols},  {"bytes", info.stored_bytes}};
  if (info.experts > 0) report.set("experts", info.experts);
  if (info.rotation_rounds > 0) report.set("krot", info.rotation_rounds);
  Json::Array extras;
  if (info.has_bias) extras.emplace_back("bias");
  if (info.has_input_scale) extras.emplace_back("input_scale");
  if (info.has_pre_quant_scale) extras.emplace_back("pre_quant_scale");
  if (info.rotation_group != 0) extras.emplace_back("convrot");
  if (info.rotation_rounds > 0) extras.emplace_back("rotation");
  if (info.full_precision) extras.emplace_back("full_precision");
  report.set("extras", extras);
  return report;
}

Json describe_formats(const io::Checkpoint& checkpoint) {
  std::map<std::string_view, Totals> by_format;
  for (const std::string& name : checkpoint.layers()) {
    const io::StoredLayer& layer = checkpoint.stored(name);
    Totals& totals = by_format[layer.format_name()];
    ++totals.layers;
    totals.weights += layer.matrices() * layer.info.rows * layer.info.cols;
    totals.bytes += layer.info.stored_bytes;
  }
  Json formats = Json::Object{};
  for (const auto& [format, totals] : by_format) {
    formats.set(format, Json::Object{{"layers", totals.layers}, {"weights", totals.weights}, {"bytes", totals.bytes}});
  }
  return formats;
}

int64_t memory_bytes(const io::Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const std::string& name : checkpoint.names()) bytes += checkpoint.entry(name).bytes;
  for (const std::string& name : checkpoint.layers())
    bytes += checkpoint.info(name).resident_bytes - checkpoint.info(name).stored_bytes;
  return bytes;
}

io::Checkpoint open_whole_or_part(const std::string& path, const InspectOptions& options, Json::Array& notes) {
  try {
    return io::Checkpoint(path, options.layout);
  } catch (const Error& whole) {
    if (options.verify) throw;
    notes.emplace_back(cat("only the blocks whose shards are all here are counted: ", whole.what()));
    try {
      return io::Checkpoint(path, options.layout, io::Shards::some);
    } catch (const Error&) {
      fail(whole.what());
    }
  }
}

/// Notes what would keep the family from running the checkpoint.
void compare_with_table(const io::Checkpoint& checkpoint, const models::Family& family, Json::Array& notes) try {
  const nn::TensorTable table = family.tensors(checkpoint);
  const models::ModelPart held = models::stored_part(checkpoint);
  std::vector<std::string> missing;
  for (const nn::TensorSpec& spec : table) {
    if (nn::is_stored(checkpoint, spec)) {
      nn::check_stored(checkpoint, spec);
    } else if (!spec.tied && (spec.role != nn::TensorRole::embedding || !held.has_embedding)) {
      missing.push_back(spec.stored_name());
    }
  }
  if (!missing.empty())
    notes.emplace_back(
        cat(missing.size(), " of the model's ", table.size(), " weights are missing, such as ", missing[0]));
} catch (const Error& error) {
  notes.emplace_back(cat("it cannot run: ", error.what()));
}

}  // namespace

Json inspect(const std::string& path, const InspectOptions& options, const Progress& progress) {
  Json::Array notes;
  const io::Checkpoint checkpoint = open_whole_or_part(path, options, notes);
  for (const std::string& note : checkpoint.notes()) notes.emplace_back(note);
  if (options.verify) {
    ThreadPool threads(options.threads);
    for (const std::string& note : io::verify(checkpoint, threads, progress)) notes.emplace_back(note);
  }
  const models::Family* family = models::find_family(checkpoint);
  if (family != nullptr) compare_with_table(checkpoint, *family, notes);
  Json::Array layers;
  for (const std::string& name : checkpoint.layers()) layers.push_back(describe_layer(checkpoint.stored(name)));
  return Json::Object{{"path", checkpoint.path()},
                      {"family", family == nullptr ? Json() : Json(family->name)},
                      {"dialect", name_of(checkpoint.dialect())},
                      {"evidence", Json::Array(checkpoint.evidence().begin(), checkpoint.evidence().end())},
                      {"notes", notes},
                      {"files", checkpoint.files().shards().size()},
                      {"tensors", checkpoint.names().size()},
                      {"bytes", checkpoint.files().file_bytes()},
                      {"memory_bytes", memory_bytes(checkpoint)},
                      {"verified", options.verify},
                      {"formats", describe_formats(checkpoint)},
                      {"layers", std::move(layers)}};
}

}  // namespace halfbyte::jobs
