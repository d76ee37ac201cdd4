package kept

import "errors"

// Forget removes all that this package has made on the node. store is empty on one without host-local.
// The address of a sandbox that still runs stays taken, and runs says which do.
func Forget(store HostLocal, runs func(sandbox string) (bool, error)) error {
	err := errors.Join(new(Translator).Apply(nil, nil, nil), Answer(nil))
	if store == "" || err != nil {
		return err
	}
	_, err = store.Reserve(nil, runs)
	return err
}
