// The model families. A new one is a folder under models/ and a line in the table in families.cpp.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "io/checkpoint.h"
#include "jobs/run.h"
#include "models/language_model.h"

namespace halfbyte::jobs {

struct Family {
  using LoadLanguageModel = std::unique_ptr<models::LanguageModel> (*)(Context&, const io::Checkpoint&,
                                                                       const Progress&);

  std::string_view name;
  std::string_view kind;  ///< "language" or "video": which jobs take it
  bool (*recognises)(const io::Checkpoint&);
  Defaults defaults{};
  LoadLanguageModel load_language_model = nullptr;
};

/// Opens `path` under the layout that the user chose.
io::Checkpoint open_checkpoint(const std::string& path, const Choices& choices, io::Shards shards = io::Shards::all);

/// Throws if a choice belongs to another family.
void require_applicable(const Choices& choices, const io::Checkpoint& checkpoint);

/// Throws, naming what was found and what is supported, if no family recognises the checkpoint.
const Family& family_of(const io::Checkpoint& checkpoint);

/// `usual`, but w4a8 on every device for a ParoQuant checkpoint, which was made for it.
Defaults defaults_for(const io::Checkpoint& checkpoint, Defaults usual);

}  // namespace halfbyte::jobs
