"""Find an initialization and a learning rate for 50 plain ReLU layers, and train on digits."""

import mxinit  # before mxnet, which Python 3.12 needs

import mxnet as mx
from mxnet import autograd, gluon
from sklearn.datasets import load_digits

images, digits = (array.astype("float32") for array in load_digits(return_X_y=True))
images /= 16
batches = gluon.data.DataLoader(gluon.data.ArrayDataset(images[:1300], digits[:1300]), 50)
net, loss = mxinit.MLP([64] * 50, 10), gluon.loss.SoftmaxCELoss()

result = mxinit.compare(net, batches, loss=loss, optimizer_params={"momentum": 0.9}, steps=500)
print(result)
mxinit.plot.comparison(result).savefig("comparison.png")

mxinit.initialize(net, result.best.init, seed=0, force=True)
net.hybridize()
trainer = gluon.Trainer(
    net.collect_params(), "sgd", {"learning_rate": result.best.rate, "momentum": 0.9}
)
for _ in range(8):
    for x, y in batches:
        with autograd.record():
            error = loss(net(x), y)
        error.backward()
        trainer.step(len(x))
guesses = net(mx.nd.array(images[1300:])).asnumpy().argmax(axis=1)
print(f"Test accuracy: {(guesses == digits[1300:]).mean():.0%}")
