/* What bindgen reads. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include <infiniband/driver.h>

/* The symbol of verbs_register_driver ends in the private ABI version. This gives it a fixed name. */
#define QUOTED(name) #name
#define SYMBOL(name) QUOTED(name)
void verbs_register_provider(const struct verbs_device_ops *ops) __asm__(SYMBOL(verbs_register_driver));
