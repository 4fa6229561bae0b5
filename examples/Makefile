# In this folder: vhca build -- make
CFLAGS = -O2 -Wall -Wextra -Werror
LDLIBS = -libverbs
PROGRAMS = first-write overrun peer poll-or-block sequencer

all: $(PROGRAMS)

$(PROGRAMS): %: %.c connect.h
	$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)

peer: LDLIBS += -lrdmacm

clean:
	rm -f $(PROGRAMS)

.PHONY: all clean
