#include <pcp/pmapi.h>
#include <pcp/pmda.h>

/* PCP 7 changed pmResult and gave the form that agents use a new name. */
#ifdef pmdaResult
typedef pmdaResult hwperf_result;
#else
typedef pmResult hwperf_result;
#endif
