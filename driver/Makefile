# SPDX-License-Identifier: GPL-2.0
#
# KDIR must be a kernel build folder that has the Rust crates' metadata.
# CLIPPY=1 lints, and makes every warning an error.

KDIR ?= /lib/modules/$(shell uname -r)/build

# BTF for a module needs the vmlinux of the build, which a distribution does not ship.
modules:
	$(MAKE) -C $(KDIR) M=$(CURDIR) CONFIG_DEBUG_INFO_BTF_MODULES= $@

clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) $@

.PHONY: modules clean
