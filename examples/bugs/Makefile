# In the folder above: vhca build -- make -C bugs
CFLAGS = -g -O2 -Wall -Wextra -Werror
LDLIBS = -libverbs
BUGS = buffer-reused mr-in-use mr-stale missing-fence write-race leak
MENDED = $(BUGS:=-mended)

all: $(BUGS) $(MENDED)

$(BUGS): %: %.c loopback.h ../connect.h
	$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)

$(MENDED): %-mended: %.c loopback.h ../connect.h
	$(CC) $(CFLAGS) -DMENDED -o $@ $< $(LDLIBS)

clean:
	rm -f $(BUGS) $(MENDED)

.PHONY: all clean
