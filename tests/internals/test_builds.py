import torch

from safetrain._doctor.binaries import Code
from safetrain._torch.shortcuts import architectures


def test_architectures_are_listed_exactly_for_cuda_builds():
    names = architectures()
    assert bool(names) == (torch.version.cuda is not None)
    assert all(Code.named(name) for name in names)


def test_torch_still_reads_its_own_list_from_the_same_place():
    assert "_cuda_getArchFlags" in torch.cuda.get_arch_list.__code__.co_names
