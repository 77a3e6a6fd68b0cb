"""What each traced tensor holds. Views and writes in place are worked out from strides, whatever made them."""

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fedkeel.kernels.graph.nodes import Merged, Node, Scalar, Updated, constant
from fedkeel.kernels.graph.views import Shape, View, dense_strides
from fedkeel.kernels.kernel import Unsupported


class _Storage:
    """The numbers of one storage, as a node whose axes are in the order of the memory."""

    def __init__(self, tensor: Tensor, node: Node) -> None:
        order = sorted((axis for axis, size in enumerate(tensor.shape) if size > 1), key=lambda a: -tensor.stride()[a])
        self.node = node.arranged(order)
        if tensor.storage_offset() or tuple(map(tensor.stride, order)) != dense_strides(self.node.shape):
            raise Unsupported("one of its operations gives a tensor with gaps")

    def locate(self, tensor: Tensor) -> tuple[Node, View]:
        """The node, with the axes merged that this tensor runs across, and the tensor as a view of that."""
        if tensor.dtype != self.node.dtype:
            raise Unsupported("it reads a tensor's bytes as another type")
        offset = int(tensor.storage_offset())
        axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]

        def stays_within(block: int) -> bool:
            reach = sum((size - 1) * stride for size, stride in axes if stride % block)
            return offset % block + reach < block

        groups = [1] if self.node.shape else []
        for block in dense_strides(self.node.shape)[:-1]:
            if stays_within(block):
                groups.append(1)
            else:
                groups[-1] += 1
        node = self.node if len(groups) == len(self.node.shape) else Merged(self.node, tuple(groups))
        blocks: Shape = dense_strides(node.shape)
        found = []
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            axis = next((axis for axis, block in enumerate(blocks) if stride >= block), None)
            found.append((size, 0, 0) if axis is None else (size, axis, stride // blocks[axis]))
        return node, View.of(found, [offset // block % size for block, size in zip(blocks, node.shape, strict=True)])


class Memory:
    """It keeps no tensor alive, apart from the constants that it has not seen made, such as frozen weights."""

    def __init__(self) -> None:
        self._storages: dict[StorageWeakRef, _Storage | None] = {}
        self._constants: dict[tuple[object, ...], Node] = {}

    def knows(self, tensor: Tensor) -> bool:
        return StorageWeakRef(tensor.untyped_storage()) in self._storages

    def bind(self, tensor: Tensor, node: Node) -> None:
        """The tensor has its storage to itself."""
        if node.shape != tensor.shape:
            raise Unsupported(f"a tensor of shape {list(tensor.shape)} was traced as {list(node.shape)}")
        if tensor.numel():
            self._storages[StorageWeakRef(tensor.untyped_storage())] = _Storage(tensor, node.to(tensor.dtype))

    def read(self, tensor: Tensor) -> Node:
        if not tensor.numel():
            return Scalar(0, tensor.dtype, tensor.shape)
        if (storage := self._storages.setdefault(StorageWeakRef(tensor.untyped_storage()), None)) is not None:
            node, view = storage.locate(tensor)
            return node.viewed(view)
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._constants:
            self._constants[key] = constant(tensor.detach())
        return self._constants[key]

    def check_writable(self, tensor: Tensor) -> None:
        if tensor.numel() and self._storages.get(StorageWeakRef(tensor.untyped_storage())) is None:
            raise Unsupported("it changes a tensor that is neither a buffer nor its own result")

    def write(self, tensor: Tensor, value: Node) -> None:
        if (storage := self._storages.get(StorageWeakRef(tensor.untyped_storage()))) is None or not tensor.numel():
            return
        if tensor.numel() == storage.node.size:
            self.bind(tensor, value.expand(tensor.shape))
        else:
            storage.node = Updated(*storage.locate(tensor), value)
