#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

namespace simulated {

// The ops of a namespace such as "aten".
inline std::vector<c10::OperatorHandle> ops_in(const std::string& space) {
  std::vector<c10::OperatorHandle> ops;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.name.rfind(space + "::", 0) == 0) ops.push_back(*op);
  }
  return ops;
}

}  // namespace simulated
