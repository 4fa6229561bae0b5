# In this folder: vhca build -- make
CFLAGS = -O2 -Wall -Wextra -Werror
LDLIBS = -libverbs
PROGRAMS = first-write overrun poll-or-block sequencer

all: $(PROGRAMS)

$(PROGRAMS): %: %.c connect.h
	$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)

clean:
	rm -f $(PROGRAMS)

.PHONY: all clean
