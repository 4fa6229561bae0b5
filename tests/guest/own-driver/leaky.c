// SPDX-License-Identifier: GPL-2.0
/* The least of drivers, written from the hardware manual. The driver opens a UAR and never closes it. */
#include <linux/module.h>
#include <linux/pci.h>

enum { RESET = 0x0c, COMMAND_ADDRESS = 0x10, START = 0x18, COMMAND_DOORBELL = 0x1c };
enum { OPEN_PAGE = 0x30, GENERATION = 1 };

static int leaky_probe(struct pci_dev *function, const struct pci_device_id *id)
{
	void __iomem *registers;
	dma_addr_t address;
	u64 *queue;

	if (pcim_enable_device(function))
		return -ENODEV;
	pci_set_master(function);
	registers = pcim_iomap(function, 0, 0);
	queue = dmam_alloc_coherent(&function->dev, 2 * PAGE_SIZE, &address, GFP_KERNEL);
	if (!registers || !queue)
		return -ENOMEM;
	pci_set_drvdata(function, (void __force *)registers);

	writel(1, registers + RESET);
	writel(lower_32_bits(address), registers + COMMAND_ADDRESS);
	writel(upper_32_bits(address), registers + COMMAND_ADDRESS + 4);
	writel(1, registers + START);
	queue[0] = OPEN_PAGE;
	queue[1] = address + PAGE_SIZE;
	queue[2] = 7;
	writel(1, registers + COMMAND_DOORBELL);
	readl(registers);
	dev_info(&function->dev, "generation %d got the status %llu\n", GENERATION, READ_ONCE(queue[0]) >> 16);
	return 0;
}

static void leaky_remove(struct pci_dev *function)
{
	writel(1, (void __iomem __force *)pci_get_drvdata(function) + RESET);
}

static const struct pci_device_id leaky_ids[] = { { PCI_DEVICE(0x1af4, 0x10f7) }, {} };
static struct pci_driver leaky_driver = {
	.name = "leaky", .id_table = leaky_ids, .probe = leaky_probe, .remove = leaky_remove,
};
module_pci_driver(leaky_driver);
MODULE_DESCRIPTION("A driver for vhca that leaks a UAR");
MODULE_LICENSE("GPL");
