/* Checks the data of eager and rendezvous messages, collectives and one-sided calls. */
#include <mpi.h>
#include <stdio.h>

#define WORDS (1 << 20)
#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition); \
		MPI_Abort(MPI_COMM_WORLD, 1); \
	} \
} while (0)

static int rank, size, next, previous;
static int own[WORDS], got[WORDS];

static int word(int owner, int index) { return (owner << 24) + index + 1; }

static void expect(const int *words, int count, int owner)
{
	for (int i = 0; i < count; i++)
		CHECK(words[i] == word(owner, i));
}

static void clear(void)
{
	for (int i = 0; i < WORDS; i++)
		got[i] = 0;
}

static void messages(void)
{
	for (int count = 1; count <= WORDS; count *= 16) {
		clear();
		MPI_Sendrecv(own, count, MPI_INT, next, 0, got, count, MPI_INT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		expect(got, count, previous);
	}
}

static void collectives(void)
{
	const int count = 50000;
	MPI_Bcast(rank == 1 ? own : got, count, MPI_INT, 1, MPI_COMM_WORLD);
	expect(rank == 1 ? own : got, count, 1);
	MPI_Allreduce(own, got, count, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
	expect(got, count, size - 1);
	clear();
	MPI_Allgather(own, count, MPI_INT, got, count, MPI_INT, MPI_COMM_WORLD);
	for (int owner = 0; owner < size; owner++)
		expect(got + owner * count, count, owner);
}

static void one_sided(void)
{
	int *exposed, one = 1, before;
	MPI_Win window;
	MPI_Win_allocate(sizeof(own), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
	MPI_Win_fence(0, window);
	MPI_Put(own, WORDS, MPI_INT, next, 0, WORDS, MPI_INT, window);
	MPI_Win_fence(0, window);
	expect(exposed, WORDS, previous);
	clear();
	MPI_Get(got, WORDS, MPI_INT, next, 0, WORDS, MPI_INT, window);
	MPI_Win_fence(0, window);
	expect(got, WORDS, rank);
	MPI_Fetch_and_op(&one, &before, MPI_INT, 0, 0, MPI_SUM, window);
	MPI_Win_fence(0, window);
	CHECK(rank != 0 || exposed[0] == word(previous, 0) + size);
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	CHECK(size >= 2 && size <= 16);
	next = (rank + 1) % size;
	previous = (rank + size - 1) % size;
	for (int i = 0; i < WORDS; i++)
		own[i] = word(rank, i);
	messages();
	collectives();
	one_sided();
	MPI_Finalize();
	if (rank == 0)
		printf("%d ranks intact\n", size);
	return 0;
}
