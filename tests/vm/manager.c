// SPDX-License-Identifier: GPL-2.0
/* For the test guest only: stands in for the module of NVIDIA's vGPU manager, with its three layouts.
 * The T4 has mdev types itself, the A10 has them on each virtual function, and the L40S is vendor VFIO.
 * Each card holds two vGPUs of its first type or one of its second. The ids are made up.
 */
#include <linux/mdev.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/vfio.h>

#define TYPES 2

static char *NVreg_RegistryDwords = "";
module_param(NVreg_RegistryDwords, charp, 0444);

static const struct model {
	u16 device;
	const char *ids[TYPES], *names[TYPES];
} models[] = {
	{ 0x1eb8, { "233", "234" }, { "GRID T4-8Q", "GRID T4-16Q" } },
	{ 0x2236, { "601", "602" }, { "NVIDIA A10-12Q", "NVIDIA A10-24Q" } },
	{ 0x26b9, { "1155", "1156" }, { "NVIDIA L40S-24Q", "NVIDIA L40S-48Q" } },
};

struct function {
	const struct model *model;
	struct function *card;
	struct mdev_parent parent;
	struct mdev_type types[TYPES], *listed[TYPES];
	int type, count;
};

static unsigned int room(struct function *function, int type)
{
	struct function *card = function->card;
	int left = card->count && card->type != type ? 0 : TYPES - type - card->count;

	return function == card ? left : left && !function->count;
}

static void count(struct function *function, int type, int change)
{
	function->type = function->card->type = type;
	function->count += change;
	if (function != function->card)
		function->card->count += change;
}

static struct function *owner(struct mdev_type *type)
{
	return container_of(type->parent, struct function, parent);
}

static unsigned int available(struct mdev_type *type)
{
	return room(owner(type), type - owner(type)->types);
}

static int create(struct mdev_device *vgpu)
{
	if (!available(vgpu->type))
		return -ENOSPC;
	count(owner(vgpu->type), vgpu->type - owner(vgpu->type)->types, 1);
	return 0;
}

static void destroy(struct mdev_device *vgpu)
{
	count(owner(vgpu->type), owner(vgpu->type)->type, -1);
}

static struct mdev_driver vgpu_driver = {
	.device_api = VFIO_DEVICE_API_PCI_STRING,
	.probe = create,
	.remove = destroy,
	.get_available = available,
	.driver = { .name = "nvidia-vgpu-vfio", .owner = THIS_MODULE },
};

static ssize_t creatable_vgpu_types_show(struct device *device, struct device_attribute *_, char *text)
{
	struct function *function = dev_get_drvdata(device);
	int type, length = sysfs_emit(text, "ID    : vGPU Name\n");

	for (type = 0; type < TYPES; type++)
		if (room(function, type))
			length += sysfs_emit_at(text, length, "%s  : %s\n", function->model->ids[type],
						function->model->names[type]);
	return length;
}

static ssize_t current_vgpu_type_show(struct device *device, struct device_attribute *_, char *text)
{
	struct function *function = dev_get_drvdata(device);

	return sysfs_emit(text, "%s\n", function->count ? function->model->ids[function->type] : "0");
}

static ssize_t current_vgpu_type_store(struct device *device, struct device_attribute *_, const char *text,
				       size_t length)
{
	struct function *function = dev_get_drvdata(device);
	int type = __sysfs_match_string(function->model->ids, TYPES, text);

	if (sysfs_streq(text, "0") && function->count)
		count(function, function->type, -1);
	else if (type >= 0 && room(function, type))
		count(function, type, 1);
	else
		return -EINVAL;
	return length;
}

static DEVICE_ATTR_RO(creatable_vgpu_types);
static DEVICE_ATTR_RW(current_vgpu_type);
static struct attribute *files[] = { &dev_attr_creatable_vgpu_types.attr, &dev_attr_current_vgpu_type.attr, NULL };
static const struct attribute_group vendor_vfio = { .name = "nvidia", .attrs = files };

static int probe(struct pci_dev *device, const struct pci_device_id *id)
{
	struct function *function = devm_kzalloc(&device->dev, sizeof(*function), GFP_KERNEL);
	int type;

	if (!function)
		return -ENOMEM;
	pci_set_drvdata(device, function);
	function->model = &models[id->driver_data];
	function->card = pci_get_drvdata(pci_physfn(device));
	if (device->is_physfn)
		return 0;
	if (device->device == 0x26b9)
		return devm_device_add_group(&device->dev, &vendor_vfio);
	for (type = 0; type < TYPES; type++) {
		function->types[type].sysfs_name = function->model->ids[type];
		function->types[type].pretty_name = function->model->names[type];
		function->listed[type] = &function->types[type];
	}
	return mdev_register_parent(&function->parent, &device->dev, &vgpu_driver, function->listed, TYPES);
}

static void release(struct pci_dev *device)
{
	struct function *function = pci_get_drvdata(device);

	if (device->is_physfn)
		pci_disable_sriov(device);
	else if (function->listed[0])
		mdev_unregister_parent(&function->parent);
}

static const struct pci_device_id cards[] = {
	{ PCI_VDEVICE(NVIDIA, 0x1eb8), 0 }, { PCI_VDEVICE(NVIDIA, 0x2236), 1 }, { PCI_VDEVICE(NVIDIA, 0x26b9), 2 }, {}
};

static struct pci_driver card_driver = {
	.name = "nvidia",
	.id_table = cards,
	.probe = probe,
	.remove = release,
	.sriov_configure = pci_sriov_configure_simple,
};

static int __init start(void)
{
	return mdev_register_driver(&vgpu_driver) ?: pci_register_driver(&card_driver);
}

module_init(start);
MODULE_SOFTDEP("pre: cards");
MODULE_LICENSE("GPL");
