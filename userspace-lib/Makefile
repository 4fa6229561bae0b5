# Builds provider.so against the libibverbs and the glibc of the system that runs make.
# libibverbs loads it under the name libvhca-rdmav<N>.so, where N is its private ABI version.
#
# RDMA_CORE: a configured build folder of that system's rdma-core, for its private headers.
# KDIR:      a kernel build folder with Rust. zerocopy comes from there, so that the provider needs
#            nothing but Debian, and shares the driver's version.
# LIBRARIES: a folder with the libibverbs.so and libc.so of another system, to build for that one.
# CLIPPY=1:  lints, and makes every warning an error.

ZEROCOPY := $(KDIR)/source/rust/zerocopy/src/lib.rs
DERIVE := --extern zerocopy_derive=$(KDIR)/rust/libzerocopy_derive.so
RUSTFLAGS := --edition=2021 -Copt-level=3 -Ccodegen-units=1 -Cpanic=abort -L. -L$(KDIR)/rust
# A stack for `--check` is unwound through the provider's own frames.
RUSTFLAGS += -Cforce-unwind-tables=yes
# TCG leaves its translated code at every indirect jump, which costs more than a row of compares.
RUSTFLAGS += -Cllvm-args=--min-jump-table-entries=64
LINTED_RUSTC := $(if $(CLIPPY),clippy-driver -Dwarnings,rustc)

LINKING := -libverbs $(if $(LIBRARIES),-Lnative=$(LIBRARIES) -Clink-arg=-zdefs)

# What not every release of rdma-core has: a name for `cfg`, and a pattern in the bindings.
FEATURES := \
	atomic_write:wr_atomic_write: \
	flush:wr_flush: \
	import_dm:unimport_dm: \
	context_files:ibv_cmd_get_context[^\;]*fd_arr: \
	cq_provider_attr:ibv_cmd_create_cq_ex[^\;]*prov_attr: \
	dmabuf_driver_attrs:ibv_cmd_reg_dmabuf_mr[^\;]*driver: \
	qp_driver_attrs:ibv_cmd_create_qp_ex2[^\;]*driver:
FOUND = $(shell for feature in $(FEATURES); do \
	tr -d '\n' <bindings.rs | grep -q "$${feature#*:}" && echo "--cfg=$${feature%%:*}"; done)
RELEASE = $(shell sed -n 's/.* PACKAGE_VERSION "\([0-9]*\).*/\1/p' $(RDMA_CORE)/include/config.h)

provider.so: $(shell find src -name '*.rs') bindings.rs libvhca_abi.rlib
	BINDINGS=$(CURDIR)/bindings.rs RDMA_CORE_RELEASE=$(RELEASE) $(LINTED_RUSTC) $(RUSTFLAGS) $(FOUND) \
		-Clto --crate-type=cdylib --crate-name=vhca_provider --extern vhca_abi --extern zerocopy \
		$(LINKING) -o $@ src/lib.rs

libvhca_abi.rlib: $(shell find ../abi/src -name '*.rs') libzerocopy.rlib
	rustc $(RUSTFLAGS) --crate-type=rlib --crate-name=vhca_abi --extern zerocopy $(DERIVE) \
		../abi/src/lib.rs

libzerocopy.rlib: $(ZEROCOPY) Makefile
	CARGO_PKG_VERSION=0.8 rustc $(RUSTFLAGS) --crate-type=rlib --crate-name=zerocopy \
		--cap-lints=allow $<

bindings.rs: bindings.h Makefile $(RDMA_CORE)/include/config.h
	bindgen $< -o $@ --rust-target 1.85 --with-derive-default --no-layout-tests --no-doc-comments \
		--no-prepend-enum-name --no-debug '.*' --blocklist-function 'verbs_register_driver_.*' \
		--allowlist-function '_?verbs_.*|ibv_cmd_.*|ibv_do(nt)?fork_range|ibv_query_gid|m(un)?map|madvise|free' \
		--allowlist-function 'dl(addr|open|sym)|backtrace|getauxval|on_exit|pthread_mutex_(un)?lock|__errno_location' \
		--allowlist-type 'ibv_.*|verbs_qp_mask' \
		--allowlist-var 'IBV_.*|VERBS_MATCH_.*|PROT_.*|MAP_.*|MADV_WIPEONFORK|RTLD_NOW|AT_PHDR|E[A-Z]+' \
		--allowlist-type rdma_driver_id -- -I$(RDMA_CORE)/include

.DELETE_ON_ERROR:
