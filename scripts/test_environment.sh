# Source this from the repository's root, in bash. It activates .venv with all that the tests need, and provides a
# software Vulkan driver where there is no driver, and always in CI.

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
if ! cmp -s pyproject.toml .venv/installed-pyproject.toml || ! (cd / && python -c 'import devfw, pytest, sys
sys.exit("site-packages" in devfw.__file__)' 2>/dev/null); then
    echo "Installing devfw and the tests' packages into .venv"
    python -m pip install --quiet --editable ".[test]" --constraint scripts/test_constraints.txt
    cp pyproject.toml .venv/installed-pyproject.toml
fi

vulkan_exists() {
    python -c 'import devfw, sys; sys.exit(not devfw.device("vulkan:0").exists)'
}

# conda-forge's lavapipe is recent: it has cooperative matrices, and is several times faster than Debian 12's.
install_vulkan_from_conda_forge() {
    local conda prefix="$PWD/.tools/vulkan"
    if [ ! -d "$prefix/loader" ]; then
        conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
        [ "$(uname -s)" = Linux ] || return 1
        echo "Installing a software Vulkan driver into .tools/vulkan"
        "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            mesa-lavapipe libvulkan-loader vulkan-validation-layers flatbuffers >/dev/null || return 1
        # As little as possible goes on the library path. The layer needs a newer C++ runtime than numpy may load.
        mkdir "$prefix/loader"
        ln -s "$prefix"/lib/{libvulkan.so.1,libVkLayer_khronos_validation.so,libstdc++.so.6} "$prefix/loader"
    fi
    export LD_LIBRARY_PATH="$prefix/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    export PATH="$PATH:$prefix/bin"  # For flatc, which holds the .dfw writer to its schema.
    export VK_ADD_LAYER_PATH="$prefix/share/vulkan/explicit_layer.d"
    VK_DRIVER_FILES=$(echo "$prefix"/share/vulkan/icd.d/lvp_icd*.json)
    export VK_DRIVER_FILES
}

install_vulkan_from_apt() {
    command -v apt-get >/dev/null && [ "$(id -u)" = 0 ] || return 1
    echo "Installing a software Vulkan driver with apt-get"
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        libvulkan1 mesa-vulkan-drivers vulkan-validationlayers flatbuffers-compiler >/dev/null
}

if [ "${CI:-}" = true ] || ! vulkan_exists; then
    install_vulkan_from_conda_forge || install_vulkan_from_apt || true
    if ! vulkan_exists; then
        echo "There is no Vulkan driver, so its tests cannot run. Put micromamba on the PATH and run this again, or" >&2
        echo "install one: sudo apt-get install libvulkan1 mesa-vulkan-drivers, or brew install molten-vk vulkan-loader." >&2
        [ "${CI:-}" != true ] || return 1
    fi
fi
