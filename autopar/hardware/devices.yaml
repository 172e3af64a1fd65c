# Nominal figures. Rates are dense (no sparsity); link speeds are per device, each way.
# memory_gib is what the driver reports in all; reserved_gib is the part that the runtime
# (context, collective buffers, loaded kernels) holds outside the tensor allocator.
# The aliases include the name that the driver reports, without its maker and in lower case.
# `architecture` decides which float8 recipes and kernels a device has. It also names the entry of
# efficiency.yaml that says how near to these figures real kernels come, unless `kernels` names another.
# `efficiency` changes single figures of that entry.
# `mesh_links` marks a node without a switch: a device's rate is then split among that many links, one to
# each other device.
a100-sxm-40gb:
  source: NVIDIA A100 data sheet; DGX A100 has one 200 Gb/s port for each GPU
  aliases: [a100-40gb, a100-40g, a100-sxm4-40gb]
  architecture: ampere
  tflops: 312
  fp32_tflops: 19.5
  memory_gib: 39.5
  reserved_gib: 1.2
  memory_gb_per_s: 1555
  intra_node_gb_per_s: 300
  inter_node_gb_per_s: 25
  processors: 108
a100-sxm-80gb:
  source: NVIDIA A100 data sheet; DGX A100 has one 200 Gb/s port for each GPU
  aliases: [a100, a100-80gb, a100-80g, a100-sxm4-80gb]
  architecture: ampere
  tflops: 312
  fp32_tflops: 19.5
  memory_gib: 79.2
  reserved_gib: 1.2
  memory_gb_per_s: 2039
  intra_node_gb_per_s: 300
  inter_node_gb_per_s: 25
  processors: 108
a100-pcie-80gb:
  source: NVIDIA A100 data sheet; PCIe 4.0 x16, without NVLink bridges
  aliases: [a100-pcie, a100-80gb-pcie]
  architecture: ampere
  tflops: 312
  fp32_tflops: 19.5
  memory_gib: 79.2
  reserved_gib: 1.0
  memory_gb_per_s: 1935
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 6.25
  processors: 108
h100-sxm-80gb:
  source: NVIDIA H100 data sheet; DGX H100 has one 400 Gb/s port for each GPU
  aliases: [h100, h100-sxm, h100-80gb, h100-80g, h100-80gb-hbm3, h100-sxm5-80gb]
  architecture: hopper
  tflops: 989
  fp8_tflops: 1979
  fp32_tflops: 67
  memory_gib: 79.2
  reserved_gib: 1.5
  memory_gb_per_s: 3350
  intra_node_gb_per_s: 450
  inter_node_gb_per_s: 50
  processors: 132
h100-96gb-500w:
  source: >-
    torchtitan's benchmark notes: 95 GiB of HBM2e at 2.4 TB/s, capped at 500 W. Its peak is not
    published; these rates, 0.87 of the SXM's, are fitted to those benchmarks
  aliases: []
  architecture: hopper
  tflops: 865
  fp8_tflops: 1730
  fp32_tflops: 56
  memory_gib: 95.0
  reserved_gib: 1.5
  memory_gb_per_s: 2400
  intra_node_gb_per_s: 450
  inter_node_gb_per_s: 50
  processors: 132
h100-pcie-80gb:
  source: NVIDIA H100 data sheet; PCIe 5.0 x16, without NVLink bridges
  aliases: [h100-pcie]
  architecture: hopper
  tflops: 756
  fp8_tflops: 1513
  fp32_tflops: 51
  memory_gib: 79.2
  reserved_gib: 1.2
  memory_gb_per_s: 2000
  intra_node_gb_per_s: 64
  inter_node_gb_per_s: 12.5
  processors: 114
h200-sxm-141gb:
  source: NVIDIA H200 data sheet; DGX H200 has one 400 Gb/s port for each GPU
  aliases: [h200, h200-sxm]
  architecture: hopper
  tflops: 989
  fp8_tflops: 1979
  fp32_tflops: 67
  memory_gib: 139.7
  reserved_gib: 1.5
  memory_gb_per_s: 4800
  intra_node_gb_per_s: 450
  inter_node_gb_per_s: 50
  processors: 132
h800-sxm-80gb:
  source: >-
    NVIDIA H800 data sheet: an H100 whose NVLink is cut to 400 GB/s in both directions together.
    The DeepSeek-V3 report gives one 400 Gb/s port for each GPU
  aliases: [h800, h800-sxm, h800-80gb]
  architecture: hopper
  tflops: 989
  fp8_tflops: 1979
  fp32_tflops: 67
  memory_gib: 79.1
  reserved_gib: 1.5
  memory_gb_per_s: 3350
  intra_node_gb_per_s: 200
  inter_node_gb_per_s: 50
  processors: 132
h20-sxm-96gb:
  source: >-
    NVIDIA publishes no data sheet. These are the figures that the trade press reports, whose peak torchtitan
    also uses. One 200 Gb/s port for each GPU is assumed
  aliases: [h20, h20-sxm, h20-96gb]
  architecture: hopper
  kernels: h20
  tflops: 148
  fp8_tflops: 296
  fp32_tflops: 44
  memory_gib: 95.0
  reserved_gib: 1.5
  memory_gb_per_s: 4000
  intra_node_gb_per_s: 450
  inter_node_gb_per_s: 25
  processors: 78
b200-sxm-180gb:
  source: NVIDIA HGX B200 and DGX B200 data sheets, divided by their 8 GPUs
  aliases: [b200, b200-sxm]
  architecture: blackwell
  tflops: 2250
  fp8_tflops: 4500
  fp32_tflops: 75
  memory_gib: 178.3
  reserved_gib: 2.0
  memory_gb_per_s: 7700
  intra_node_gb_per_s: 900
  inter_node_gb_per_s: 50
  processors: 148
gb200:
  source: >-
    NVIDIA GB200 NVL72 data sheet, divided by its 72 GPUs: 186 GB each and one 400 Gb/s port.
    Two GPUs share a Grace, with its 480 GB and its NVLink-C2C of 450 GB/s each way
  aliases: [gb200-nvl72, gb200-186gb]
  architecture: blackwell
  tflops: 2500
  fp8_tflops: 5000
  fp32_tflops: 80
  memory_gib: 184.0
  reserved_gib: 2.0
  memory_gb_per_s: 8000
  intra_node_gb_per_s: 900
  inter_node_gb_per_s: 50
  host_gib_per_device: 223
  host_link_gb_per_s: 225
  processors: 152
gb300:
  source: >-
    NVIDIA GB300 NVL72 data sheet, divided by its 72 GPUs: 279 GB each and one 800 Gb/s port.
    Its hosts are the GB200's
  aliases: [gb300-nvl72]
  architecture: blackwell
  kernels: blackwell_ultra
  tflops: 2500
  fp8_tflops: 5000
  fp32_tflops: 80
  memory_gib: 276.5
  reserved_gib: 2.0
  memory_gb_per_s: 8000
  intra_node_gb_per_s: 900
  inter_node_gb_per_s: 100
  host_gib_per_device: 223
  host_link_gb_per_s: 225
  processors: 152
l40s-pcie-48gb:
  source: NVIDIA L40S data sheet; PCIe 4.0 x16. It is an Ada part, priced as a Hopper one
  aliases: [l40s]
  architecture: hopper
  efficiency: {cudnn_gain: 0.0, flex_share: 0.0}
  tflops: 362
  fp8_tflops: 733
  fp32_tflops: 91.6
  memory_gib: 44.4
  reserved_gib: 1.0
  memory_gb_per_s: 864
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 6.25
  processors: 142
# The next eight are on PCIe x16 without a peer-to-peer path, and 10 Gb/s Ethernet is assumed between nodes.
# Their tensor rates are those with fp32 accumulation. `least_host_gib` is the most that a desktop board
# usually takes, which is assumed where a job does not state its host's memory.
rtx-3090:
  source: NVIDIA Ampere GA102 white paper; PCIe 4.0
  aliases: ["3090", rtx3090, geforce-rtx-3090]
  architecture: ampere
  kernels: geforce
  tflops: 71
  fp32_tflops: 35.6
  memory_gib: 23.6
  reserved_gib: 0.5
  memory_gb_per_s: 936
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 1.25
  least_host_gib: 192
  processors: 82
rtx-4090:
  source: NVIDIA Ada white paper; PCIe 4.0
  aliases: ["4090", rtx4090, geforce-rtx-4090]
  architecture: ada
  kernels: geforce
  tflops: 165.2
  fp8_tflops: 330.3
  fp32_tflops: 82.6
  memory_gib: 23.6
  reserved_gib: 0.5
  memory_gb_per_s: 1008
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 1.25
  least_host_gib: 192
  processors: 128
rtx-5090:
  source: NVIDIA RTX Blackwell white paper; PCIe 5.0. It lacks the kernels that are written for the B200
  aliases: ["5090", rtx5090, geforce-rtx-5090]
  architecture: rtx_blackwell
  kernels: geforce
  tflops: 209.5
  fp8_tflops: 419
  fp32_tflops: 104.8
  memory_gib: 31.4
  reserved_gib: 0.5
  memory_gb_per_s: 1792
  intra_node_gb_per_s: 64
  inter_node_gb_per_s: 1.25
  host_link_gb_per_s: 64
  least_host_gib: 192
  processors: 170
rtx-a5000:
  source: NVIDIA RTX A5000 data sheet; PCIe 4.0, without an NVLink bridge
  aliases: [a5000]
  architecture: ampere
  kernels: workstation
  tflops: 111.1
  fp32_tflops: 27.8
  memory_gib: 23.6
  reserved_gib: 0.5
  memory_gb_per_s: 768
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 1.25
  processors: 64
rtx-a6000:
  source: NVIDIA RTX A6000 data sheet; PCIe 4.0, without an NVLink bridge
  aliases: [a6000]
  architecture: ampere
  kernels: workstation
  tflops: 154.8
  fp32_tflops: 38.7
  memory_gib: 47.4
  reserved_gib: 0.5
  memory_gb_per_s: 768
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 1.25
  processors: 84
a10:
  source: NVIDIA A10 data sheet; PCIe 4.0
  aliases: [a10-24gb]
  architecture: ampere
  kernels: low_power
  tflops: 125
  fp32_tflops: 31.2
  memory_gib: 22.0
  reserved_gib: 0.5
  memory_gb_per_s: 600
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 1.25
  processors: 72
l4:
  source: NVIDIA L4 data sheet; PCIe 4.0
  aliases: [l4-24gb]
  architecture: ada
  kernels: low_power
  tflops: 121
  fp8_tflops: 242
  fp32_tflops: 30.3
  memory_gib: 22.0
  reserved_gib: 0.5
  memory_gb_per_s: 300
  intra_node_gb_per_s: 32
  inter_node_gb_per_s: 1.25
  processors: 58
t4:
  source: NVIDIA T4 data sheet; PCIe 3.0. Its tensor rate is for fp16, as it has no bf16
  aliases: [tesla-t4, t4-16gb]
  architecture: turing
  tflops: 65
  fp32_tflops: 8.1
  memory_gib: 14.6
  reserved_gib: 0.5
  memory_gb_per_s: 320
  intra_node_gb_per_s: 16
  inter_node_gb_per_s: 1.25
  host_link_gb_per_s: 16
  processors: 40
mi300x-192gb:
  source: AMD Instinct MI300X data sheet; seven Infinity Fabric links of 64 GB/s each way
  aliases: [mi300x, instinct-mi300x, instinct-mi300x-oam]
  architecture: cdna3
  tflops: 1307
  fp8_tflops: 2615
  fp32_tflops: 163
  memory_gib: 192
  reserved_gib: 2.5
  memory_gb_per_s: 5300
  intra_node_gb_per_s: 448
  mesh_links: 7
  inter_node_gb_per_s: 50
  processors: 304
mi325x-256gb:
  source: AMD Instinct MI325X data sheet; the MI300X's processors and links, with more and faster memory
  aliases: [mi325x, instinct-mi325x, instinct-mi325x-oam]
  architecture: cdna3
  tflops: 1307
  fp8_tflops: 2615
  fp32_tflops: 163
  memory_gib: 256
  reserved_gib: 2.5
  memory_gb_per_s: 6000
  intra_node_gb_per_s: 448
  mesh_links: 7
  inter_node_gb_per_s: 50
  processors: 304
ascend-910b:
  source: >-
    Assumed, from figures commonly quoted for the 64 GB part: seven HCCS links of 28 GB/s each way,
    one 200 Gb/s port for each device. Training logs on it report 60.96 GiB in all
  aliases: [910b, ascend910b, ascend910b2]
  architecture: ascend
  tflops: 376
  fp32_tflops: 94
  memory_gib: 60.96
  reserved_gib: 2.0
  memory_gb_per_s: 1600
  intra_node_gb_per_s: 196
  mesh_links: 7
  inter_node_gb_per_s: 25
  processors: 24
cpu:
  source: Assumed, for one process on one x86 core at 3 GHz with AVX2, talking over loopback
  aliases: []
  architecture: cpu
  tflops: 0.096
  fp32_tflops: 0.096
  memory_gib: null  # this machine's memory, shared among the ranks of a node
  reserved_gib: 0.0
  memory_gb_per_s: 12
  intra_node_gb_per_s: 1.0
  inter_node_gb_per_s: 1.0
  processors: 0
