# A project whose tests need an RDMA device, on a machine that has none.
RUN = vhca run --sm none --timeout 2m

test: transfer
	$(RUN) -- ./transfer
	$(RUN) --fault drop=2% -- ./transfer
	$(RUN) --fault fail-registration=ENOMEM -- sh -c './transfer 2>&1 | grep "cannot register"'

transfer: transfer.c
	vhca build -- gcc -O2 -Wall -Wextra -Werror -o $@ $< -libverbs

.PHONY: test
