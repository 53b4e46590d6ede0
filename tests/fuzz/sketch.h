// A sketch is a folder of model files as a few lines of text. Offsets and lengths are worked out when it is written,
// so a changed name, type or shape still passes the first checks and reaches the code behind them.
//
//   file "config.json" TEXT                      starts a file, which holds TEXT unless lines of these kinds follow:
//   meta "key" TEXT                              an entry of a safetensors header's metadata
//   text "name" TEXT                             a U8 tensor that holds TEXT
//   tensor "name" "F32" [2,3] [0.5,1] ZEROS      a type, a shape, values that repeat, and ZEROS bytes of 0 at the end
#pragma once

#include <string>
#include <string_view>

namespace halfbyte::fuzz {

/// Of the files under `folder`.
std::string sketch_of(const std::string& folder);

/// Makes `folder` hold the sketch's files and no others. Lines that mean nothing, or that would write a large file or
/// one outside the folder, are skipped.
void write_sketch(std::string_view sketch, const std::string& folder);

std::string read_bytes(const std::string& path);
void write_bytes(const std::string& path, std::string_view bytes);
/// The bytes of a safetensors file.
std::string join_header(std::string_view header, std::string_view data);

}  // namespace halfbyte::fuzz
