// What the simulator lacks must never pass for done. torch turns this into a RuntimeError.
#pragma once
#include <bits/functexcept.h>  // <stdexcept> would take longer to compile than all the stubs
#include <stdio.h>

[[noreturn]] inline void unsupported(const char* what) {
  char message[1000];
  snprintf(message, sizeof message, "The GPU simulator does not have %s", what);
  fprintf(stderr, "%s\n", message);
  std::__throw_runtime_error(message);
}
