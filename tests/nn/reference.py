"""Reference implementations of the papers' equations, computed row by row with a network's weights."""

import math

import torch


def assert_same_value_and_gradients(actual, expected, inputs):
    """Compare `actual` with `expected`, and their vector-Jacobian products for `inputs`."""
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, inputs, direction)
    expected_gradients = torch.autograd.grad(expected, inputs, direction, materialize_grads=True)
    torch.testing.assert_close(actual_gradients, expected_gradients)


def randomize_parameters(module, std=0.4):
    """Convert `module` to float64 and resample its parameters, since values of 0 or 1 could mask a bug."""
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=std)
    return module


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def compute_cross_layers(stack, c0):
    """Return c_L and the gates of `stack` for the single row `c0`."""
    c, gates = c0, []
    for weight, b in zip(stack.weights, stack.biases, strict=True):
        cross_matrix, gate_matrix = weight[: len(c0)].T, weight[len(c0) :].T
        gates.append(1 / (1 + torch.exp(-c @ gate_matrix)) if stack.gated else torch.ones_like(c))
        c = c + c0 * (c @ cross_matrix + b) * gates[-1]
    return c, torch.stack(gates)


def apply_layer_norm(x, norm):
    centered = x - x.mean(1, keepdim=True)
    return centered / torch.sqrt((centered**2).mean(1, keepdim=True) + 1e-6) * norm.gain + norm.shift


def compute_scenario_vector(encoder, options, scenario, values, layer, role):
    if options["encoder"] == "independent":
        rows = encoder.table.weight
        return rows[scenario - 1] if scenario else rows.mean(0)
    value_embeddings, matrix = [], encoder.generator.weight.T
    for table, value in zip(encoder.tables, values or [0], strict=True):
        oov_vector = table.known.relu().mean(0)
        value_embeddings.append([oov_vector, oov_vector + table.missing[0], *table.known.relu()][value])
    if options["encoder"] == "positional":
        value_embeddings.append((encoder.layer_vectors[layer, 0] + encoder.role_vectors[role]).relu())
        matrix = torch.cat([matrix, encoder.position_generator.weight.T])
    return torch.cat(value_embeddings) @ matrix + encoder.generator.bias


def apply_adapter(z, s, layer, options, role):
    if options["attention"] == "gate":
        return z * (2 * s if options["linear_gate"] else torch.sigmoid(s))
    if options["attention"] == "metanet":
        half, d = len(s) // 2, z.shape[1]
        update = torch.relu(z @ s[:half].view(-1, d).T) @ s[half:].view(d, -1).T
        norm = layer.adapter.norms[0 if options["shared_norm"] else role]
        return apply_layer_norm(z + update if options["meta_residual"] else update, norm)
    return z


def compute_attention_network(network, options, flat, scenario, values):
    """Return the logit and the attention maps of SATrans or AutoInt for one row."""
    x = flat + network.offsets if options["field_offset"] else flat
    x, maps, head_count = x.view(network.field_count, -1), [], options["heads"]
    for layer_index, layer in enumerate(network.layers):
        q, k, v = x @ layer.query.T, x @ layer.key.T, x @ layer.value.T
        head_dim = q.shape[1] // head_count
        bilinear_matrices = torch.eye(head_dim, dtype=x.dtype).expand(head_count, head_dim, head_dim)
        if "attention" in options:
            s = [
                compute_scenario_vector(network.encoder, options, scenario, values, layer_index, role)
                for role in (0, 1)
            ]
            q, k = apply_adapter(q, s[0], layer, options, 0), apply_adapter(k, s[1], layer, options, 1)
            if options["attention"] == "bilinear":
                bilinear_matrices = s[0].view(head_count, head_dim, head_dim)
        attended = torch.zeros_like(v)
        for head in range(head_count):
            head_features = slice(head, None, head_count)
            maps.append(
                torch.softmax(
                    q[:, head_features]
                    @ bilinear_matrices[head]
                    @ k[:, head_features].T
                    / math.sqrt(head_dim),
                    dim=1,
                )
            )
            attended[:, head_features] = maps[-1] @ v[:, head_features]
        x = apply_layer_norm(x + attended @ layer.output.T, layer.norm)
    logit = x.flatten() @ network.head.weight[0] + network.head.bias[0]
    if options["hidden_units"]:
        logit = logit + compute_mlp_logit(network.beside, flat)
    return logit, torch.stack(maps).unflatten(0, (-1, head_count))


def compute_mlp_logit(module, x):
    *hidden, last = (layer for layer in module.modules() if isinstance(layer, torch.nn.Linear))
    for layer in hidden:
        x = torch.relu(layer.weight @ x + layer.bias)
    return last.weight[0] @ x + last.bias[0]
