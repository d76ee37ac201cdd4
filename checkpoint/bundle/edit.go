package bundle

import (
	"encoding/json"
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Annotate sets an annotation in the configuration.
func (b Bundle) Annotate(key, value string) error { return set(b, "annotations", key, value) }

// SetSysctls replaces the sysctls that runc writes.
func (b Bundle) SetSysctls(sysctls map[string]string) error {
	return set(b, "linux", "sysctl", sysctls)
}

// SetSeccomp replaces the seccomp profile.
func (b Bundle) SetSeccomp(profile *specs.LinuxSeccomp) error {
	return set(b, "linux", "seccomp", profile)
}

// CopyShimPath notes that the container has the sandbox's shim, which containerd notes only for the
// sandbox. After a restart it would look for the shim by name in its PATH, and drop the container.
func (b Bundle) CopyShimPath(sandbox Bundle) error {
	path, err := os.ReadFile(sandbox.File(shimPathFile))
	if err != nil {
		return err
	}
	return os.WriteFile(b.File(shimPathFile), path, 0o600)
}

// set changes one field in a section of the configuration, and keeps the fields that this release does not know.
func set[T any](b Bundle, section, field string, value T) error {
	config, err := readJSON[map[string]json.RawMessage](b, "config.json")
	if err != nil {
		return err
	}
	fields := map[string]json.RawMessage{}
	if raw, ok := (*config)[section]; ok {
		if err := json.Unmarshal(raw, &fields); err != nil {
			return err
		}
	}
	if fields[field], err = json.Marshal(value); err != nil {
		return err
	}
	if (*config)[section], err = json.Marshal(fields); err != nil {
		return err
	}
	data, err := json.Marshal(config)
	if err != nil {
		return err
	}
	return os.WriteFile(b.File("config.json"), data, 0o600)
}
