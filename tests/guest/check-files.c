/* What programs do to the shared folder from two nodes at once. */
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common.h"

enum { UPDATES = 200, MAPPED = 8192 };

/* Each node appends a byte when it is ready, so that the two do overlap. */
static void meet(const char *name)
{
	int meeting = open(name, O_WRONLY | O_CREAT | O_APPEND, 0644);
	CHECK(write(meeting, "x", 1) == 1);
	while (lseek(meeting, 0, SEEK_END) < 2)
		usleep(1000);
}

/* Adds to the number in the file "flock" or "fcntl", under that kind of lock. */
static void count(const char *kind)
{
	bool is_flock = !strcmp(kind, "flock");
	int file = open(kind, O_RDWR | O_CREAT, 0644);
	CHECK(file >= 0);
	meet(is_flock ? "flock.met" : "fcntl.met");
	for (int update = 0; update < UPDATES; update++) {
		char text[16] = "0";
		CHECK(!(is_flock ? flock(file, LOCK_EX) : lockf(file, F_LOCK, 0)));
		CHECK(pread(file, text, sizeof(text) - 1, 0) >= 0);
		usleep(500);
		CHECK(pwrite(file, text, sprintf(text, "%d\n", atoi(text) + 1), 0) > 0);
		CHECK(!(is_flock ? flock(file, LOCK_UN) : lockf(file, F_ULOCK, 0)));
	}
}

/* Stores to a mapped file, and then neither syncs nor ends, not even for SIGTERM. */
static void map(const char *name)
{
	int file = open(name, O_RDWR | O_CREAT, 0644);
	CHECK(file >= 0 && !ftruncate(file, MAPPED));
	char *bytes = mmap(NULL, MAPPED, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(bytes != MAP_FAILED);
	signal(SIGTERM, SIG_IGN);
	memset(bytes, 'x', MAPPED);
	puts("stored");
	fflush(stdout);
	pause();
}

/* Stores a node's digit to a byte of a mapped file, once the other node has its own copy of the page. */
static void store(const char *place)
{
	char node[16] = "";
	int file = open("page", O_RDWR | O_CREAT, 0644);
	CHECK(file >= 0 && !ftruncate(file, MAPPED) && !gethostname(node, sizeof(node)));
	char *bytes = mmap(NULL, MAPPED, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(bytes != MAP_FAILED);
	bytes[atoi(place)] = node[4];
	meet("page.met");
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	(!strcmp(argv[1], "map") ? map : !strcmp(argv[1], "store") ? store : count)(argv[2]);
	return 0;
}
