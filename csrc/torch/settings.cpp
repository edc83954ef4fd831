#include "settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "tensor.h"

namespace pe {
namespace {

// In any letter case. The last that is allowed is the default.
std::string read_choice(const char* name, std::initializer_list<const char*> allowed) {
  const char* const given = std::getenv(name);
  std::string value = given ? given : "", listed;
  value.erase(value.find_last_not_of(" \t\r\n") + 1);
  value.erase(0, value.find_first_not_of(" \t\r\n"));
  for (char& letter : value) letter = std::tolower(static_cast<unsigned char>(letter));
  if (value.empty()) return allowed.end()[-1];
  if (std::find(allowed.begin(), allowed.end(), value) != allowed.end()) return value;
  for (const char* each : allowed) listed += (listed.empty() ? "" : ", ") + std::string(each);
  refuse(std::string(name) + " must be one of " + listed + ", got '" + value + "'");
}

}  // namespace

const Settings& settings() {
  static const Settings read{
      pe_cpu_backend(read_choice("PE_KERNELS_ISA", {"baseline", "avx2", "avx512"}).c_str()),
      read_choice("PE_KERNELS_HUGE_PAGES", {"0", "1"}) == "1"};
  return read;
}

// Returns whether the settings are valid. `text` is then the instruction set, or else what is
// wrong.
PE_EXPORT bool pe_read_settings(const char** text) {
  try {
    *text = settings().cpu_backend->name;
    return true;
  } catch (const std::invalid_argument& error) {
    thread_local std::string message;
    *text = (message = error.what() + std::strlen(kRefusal)).c_str();
    return false;
  }
}

}  // namespace pe
