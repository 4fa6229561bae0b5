/* What bindgen reads. */

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <infiniband/driver.h>
