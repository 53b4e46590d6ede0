// From the user's `LoadOptions` to a context's `Options`.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/context.h"
#include "core/json.h"
#include "halfbyte/load_options.h"
#include "io/checkpoint.h"
#include "models/defaults.h"

namespace halfbyte::runtime {

/// One member of `LoadOptions`, as the Python binding and the command's parser present it.
struct OptionSpec {
  const char* name;  ///< of the member and the Python keyword; the flag has dashes for its underscores
  std::variant<std::string LoadOptions::*, int LoadOptions::*, bool LoadOptions::*> member;
  /// Which commands have the flag: those that "compute", read a "checkpoint", hold a whole model in "memory", or run
  /// a "video" or a "language" model.
  std::string_view scope;
  std::string_view help;
  std::vector<std::string_view> names{};  ///< its values, if they can be listed
  std::string_view metavar{};             ///< otherwise, what stands for a value in the help
  int most = INT32_MAX;                   ///< a number runs from 0 to this
};

const std::vector<OptionSpec>& option_table();

/// `parse(word)`, or nothing for an option that is left open.
template <class Parse>
auto parse_given(const std::string& word, Parse parse) {
  return word.empty() ? std::nullopt : std::optional(parse(word));
}

/// Opens `path` under the layout that the user chose.
io::Checkpoint open_checkpoint(const std::string& path, const LoadOptions& asked, io::Shards shards = io::Shards::all);
/// Throws if an option belongs to another family than the checkpoint's.
void require_applicable(const LoadOptions& asked, const io::Checkpoint& checkpoint);

/// The device defaults to `auto`, or to the CPU for the reference kernels. A recipe alone implies w4a8.
/// Throws for an unknown name, a contradiction or a GPU that cannot be used.
Options resolve_as_asked(const LoadOptions& asked, const models::Defaults& defaults = {});

/// The same, without what fails the GPU's self-check (`selftest/self_check.h`). Every job starts from this.
Options resolve(const LoadOptions& asked, const models::Defaults& defaults = {});

/// How the work on `ctx` so far has run: `device`, `card` (a GPU's name), `threads`, `dtype`, `precision`, the distinct
/// `recipes` among those given, the set of `kernels` and the ones `used`. Every job's report has this under "run".
Json describe_run(Context& ctx, std::vector<Recipe> recipes);

}  // namespace halfbyte::runtime
