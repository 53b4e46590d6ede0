// What a model's files hold, as 16 hexadecimal digits: the same for a copy, and another after any change.
//
// Every byte is read. `cache` is a folder in which the hashes of large files are remembered by inode, size and times,
// so that this happens once; it may be empty or unwritable.
#pragma once

#include <string>

#include "jobs/h3/video/parts.h"

namespace halfbyte::jobs {

std::string fingerprint_file(const std::string& path, const std::string& cache);

/// Of the weights and of every config that the part reads. Without pictures, a text encoder's vision shards and
/// processor do not count, since they may not have been fetched.
std::string fingerprint(Part part, const io::Checkpoint& checkpoint, const std::string& cache,
                        bool with_pictures = true);
/// The same from a path, which may also be a tokenizer's.
std::string fingerprint(Part part, const std::string& path, const std::string& cache, bool with_pictures = true,
                        const LoadOptions& asked = {});

}  // namespace halfbyte::jobs
