package ipc

import "drover.dev/drover/checkpoint/memory/segments"

// OfferSegments lets each CRIU that starts before withdraw is called inherit the shared memory that was
// pre-copied to a container's folder. It returns the options for that container's.
func OfferSegments(dir string) (options []string, withdraw func(), err error) {
	var c Container
	offer := &inheritance{options: map[Container][]string{}}
	if err := segments.Open(dir, func(key string, fd int) error { return offer.add(c, "/memfd:"+key, fd) }); err != nil {
		offer.close()
		return nil, nil, err
	}
	return offer.options[c], offer.close, nil
}
