// Quantising works on NumPy's arrays, so Python calls this directly.
#include "export.h"
#include "isa.h"
#include "quantize/routines.h"

// An unknown `kernel` means the portable one.
ABELE_EXPORT void abele_round_group(const char* kernel, const abele::quantize::Group* group, float* work) {
  const abele::Isa isa = abele::find_supported_isa(kernel).value_or(abele::Isa::kPortable);
  abele::routines_of<abele::quantize::Routines>(isa).round(*group, work);
}
