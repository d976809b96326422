<!-- A made-up machine for `gpuyard demo`: two NVLink pairs of A100s, and a T4. -->
<nvidia_smi_log>
  <driver_version>580.65.06</driver_version>
  <cuda_version>13.0</cuda_version>
  <gpu id="00000000:17:00.0">
    <product_name>NVIDIA A100 80GB PCIe</product_name>
    <uuid>GPU-made-up-0</uuid>
    <pci><pci_device_id>20B510DE</pci_device_id></pci>
    <fb_memory_usage><total>81920 MiB</total></fb_memory_usage>
  </gpu>
  <gpu id="00000000:18:00.0">
    <product_name>NVIDIA A100 80GB PCIe</product_name>
    <uuid>GPU-made-up-1</uuid>
    <pci><pci_device_id>20B510DE</pci_device_id></pci>
    <fb_memory_usage><total>81920 MiB</total></fb_memory_usage>
  </gpu>
  <gpu id="00000000:B1:00.0">
    <product_name>NVIDIA A100 80GB PCIe</product_name>
    <uuid>GPU-made-up-2</uuid>
    <pci><pci_device_id>20B510DE</pci_device_id></pci>
    <fb_memory_usage><total>81920 MiB</total></fb_memory_usage>
  </gpu>
  <gpu id="00000000:B2:00.0">
    <product_name>NVIDIA A100 80GB PCIe</product_name>
    <uuid>GPU-made-up-3</uuid>
    <pci><pci_device_id>20B510DE</pci_device_id></pci>
    <fb_memory_usage><total>81920 MiB</total></fb_memory_usage>
  </gpu>
  <gpu id="00000000:CA:00.0">
    <product_name>Tesla T4</product_name>
    <uuid>GPU-made-up-4</uuid>
    <pci><pci_device_id>1EB810DE</pci_device_id></pci>
    <fb_memory_usage><total>15360 MiB</total></fb_memory_usage>
  </gpu>
</nvidia_smi_log>
