// What the families' tables of stages tell about a trace whose model is not known.
#include <algorithm>
#include <tuple>

#include "models/family.h"
#include "verify/diff.h"

namespace halfbyte::verify {
namespace {

using models::role_of, models::Stage, models::StageTable;

constexpr std::string_view kDigits = "0123456789";

// Pads each number with zeros, so that text order is numeric order.
std::string padded(std::string_view name) {
  constexpr size_t kWidth = 20;
  std::string text;
  while (!name.empty()) {
    const size_t digits = std::min(name.find_first_not_of(kDigits), name.size());
    if (digits > 0) text.append(kWidth - std::min(digits, kWidth), '0');
    const size_t taken = std::max<size_t>(digits, 1);
    text += name.substr(0, taken);
    name.remove_prefix(taken);
  }
  return text;
}

/// The size of `stages` if it is not among them.
int64_t place_in(const std::vector<Stage>& stages, std::string_view name) {
  return std::ranges::find(stages, name, &Stage::name) - stages.begin();
}

/// The table's order, with unknown names just before "out", and the outputs of a sampling step after it.
int64_t place_in_layer(const StageTable& table, std::string_view role) {
  const int64_t last = std::ssize(table.layer) - 1;
  const int64_t place = place_in(table.layer, role);
  if (place <= last) return place < last ? place : last + 1;
  return find_stage(table.outputs, role) != nullptr ? last + 2 + place_in(table.outputs, role) : last;
}

std::tuple<int, std::string, int64_t, std::string> sort_key(const StageTable& table, std::string_view name) {
  if (find_stage(table.inputs, name) != nullptr) return {0, "", place_in(table.inputs, name), ""};
  if (find_stage(table.outputs, name) != nullptr) return {3, "", place_in(table.outputs, name), ""};
  const size_t dot = name.rfind('.');
  if (dot != std::string_view::npos && dot > 0 && kDigits.find(name[dot - 1]) != std::string_view::npos)
    return {1, padded(name.substr(0, dot)), place_in_layer(table, role_of(name)), padded(name)};
  return {2, "", place_in_layer(table, name), padded(name)};
}

void add_missing(std::vector<Stage>& stages, const std::vector<Stage>& more) {
  for (const Stage& stage : more) {
    if (find_stage(stages, stage.name) == nullptr) stages.push_back(stage);
  }
}

}  // namespace

StageTable table_for(const io::TraceSource& trace) {
  const auto matches = [&](const models::Family& family) {
    const StageTable& table = family.stages;
    int64_t count = 0;
    for (const io::TraceStage& stage : trace.stages()) {
      count += find_stage(table.layer, role_of(stage.name)) != nullptr ? 2 : 0;
      count += stage.name.starts_with(table.stem) || find_stage(table.inputs, stage.name) != nullptr ? 1 : 0;
    }
    return count;
  };
  StageTable table = std::ranges::max_element(models::families(), {}, matches)->stages;
  for (const models::Family& family : models::families()) {
    add_missing(table.inputs, family.stages.inputs);
    add_missing(table.outputs, family.stages.outputs);
  }
  // Those of a case with one linear layer.
  add_missing(
      table.inputs,
      {{"weight"}, {"y", {2, 1}}, {"act_global_scale", {2, 1}}, {"act_block_scales", {2, 1}}, {"act_values", {2, 1}}});
  return table;
}

std::vector<const io::TraceStage*> execution_order(const io::TraceSource& trace, const StageTable& table) {
  std::vector<const io::TraceStage*> order;
  for (const io::TraceStage& stage : trace.stages()) order.push_back(&stage);
  std::ranges::stable_sort(order.begin() + trace.ordered_stages(), order.end(), {},
                           [&](const io::TraceStage* stage) { return sort_key(table, stage->name); });
  return order;
}

}  // namespace halfbyte::verify
