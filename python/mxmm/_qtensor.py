"""The name under which programs that release 5ffe39d exported hold their example inputs."""

from mxmm._tensor.qtensor import QTensor as QTensor
