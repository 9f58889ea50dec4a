#pragma once

#include <string>

#include "tensorshm/store.hpp"

namespace tensorshm::cli {

/// Has the Python package load files that take PyTorch or NumPy to read. If it returns false,
/// Python has printed why. Throws Unsupported if there is no Python.
bool load_with_python(const Store& store, const std::string& name, const std::string& path,
                      Device device, bool evictable);

}  // namespace tensorshm::cli
