// SPDX-License-Identifier: GPL-2.0
/* For the test guest only: makes the kernel take some of QEMU's devices for NVIDIA's cards.
 * pci-testdev is a T4. An NVMe controller, which has real virtual functions, is an A10 on bus 1, else an L40S.
 */
#include <linux/module.h>
#include <linux/pci.h>

static void disguise(struct pci_dev *device)
{
	struct pci_dev *card = pci_physfn(device);

	if (card != device && card->vendor == PCI_VENDOR_ID_NVIDIA)
		device->device = card->device;
	else if (device->vendor == PCI_VENDOR_ID_REDHAT && device->device == 0x0005)
		device->device = 0x1eb8;
	else if (device->vendor == PCI_VENDOR_ID_REDHAT && device->device == 0x0010)
		device->device = device->bus->number == 1 ? 0x2236 : 0x26b9;
	else
		return;
	device->vendor = PCI_VENDOR_ID_NVIDIA;
	device->class = PCI_CLASS_DISPLAY_3D << 8;
}

static int on_bus_event(struct notifier_block *block, unsigned long event, void *device)
{
	if (event == BUS_NOTIFY_ADD_DEVICE)
		disguise(to_pci_dev(device));
	return NOTIFY_DONE;
}

static struct notifier_block watcher = { .notifier_call = on_bus_event };

static int __init start(void)
{
	struct pci_dev *device = NULL;

	for_each_pci_dev(device)
		disguise(device);
	return bus_register_notifier(&pci_bus_type, &watcher);
}

module_init(start);
MODULE_LICENSE("GPL");
