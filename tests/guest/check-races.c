/* Does what an administrator might do to a device that has just failed. */
#include <unistd.h>

#include "common.h"

/* Says "ready", waits for the device to fail and then for argv[1] milliseconds, and runs argv[2]. */
int main(int argc, char **argv)
{
	struct ibv_context *context = open_device();
	struct ibv_async_event event;

	CHECK(argc == 3 && context && write(STDOUT_FILENO, "ready\n", 6) == 6);
	do {
		CHECK(!ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != IBV_EVENT_DEVICE_FATAL);
	usleep(1000 * atoi(argv[1]));
	execl("/bin/sh", "sh", "-ec", argv[2], (char *)NULL);
	return 1;
}
