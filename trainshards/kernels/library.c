#include "common.h"

/* setup.py defines it, so that a library is never used with other sources than its own. */
i64 source_checksum(void) { return SOURCE_CHECKSUM; }
